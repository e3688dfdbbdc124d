"""From dicts, frames and arrays to names and float64 columns. All validation is here."""
