"""The arguments, axes and results of each public function of arrays."""
