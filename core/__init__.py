"""Settings, records, problem files, the run folder and the weights format."""
