"""This package writes files safely, checks their versions, and migrates what earlier releases stored."""
