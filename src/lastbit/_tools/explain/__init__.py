"""Recording optimizers, and telling why two runs differ."""
