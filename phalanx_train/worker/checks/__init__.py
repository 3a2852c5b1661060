"""What refuses a script that would not resume exactly."""
