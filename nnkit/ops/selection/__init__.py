"""Top-k selection and sampling."""
