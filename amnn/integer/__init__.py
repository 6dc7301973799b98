"""A network in integers: its steps, how they are found, and what a hardware team gets. See docs/hardware.md."""
