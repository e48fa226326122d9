"""What each command does. Results go to standard output, and notes to standard error."""
