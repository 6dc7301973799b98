"""This package builds and binds the native libraries, and makes every private call into torch."""
