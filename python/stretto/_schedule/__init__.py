"""The solver that derives a loop's software pipeline. Nothing here runs when Stretto computes."""
