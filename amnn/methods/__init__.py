"""This package holds the algorithms that work on a whole converted model, such as adaptation and screening."""
