"""Statistics from which the residuals can be judged, whatever the coefficients turn out to be."""
