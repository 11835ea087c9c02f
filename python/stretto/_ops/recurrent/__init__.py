"""Linear attention, which `stretto.recurrent` exports."""
