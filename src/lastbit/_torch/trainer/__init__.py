"""Makes a run of transformers' `Trainer`, or of one of TRL's, independent of how its steps are split."""
