"""An operator and its measurements, as a problem that a solver can descend."""
