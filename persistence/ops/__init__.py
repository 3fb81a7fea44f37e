"""What operators do with a store. Each command of the command line is a function here first."""
