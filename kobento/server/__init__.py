"""HTTP shapes to engine requests, and back."""
