"""`stretto.Engine`. C++ schedules and samples, and this runs the model and handles text."""
