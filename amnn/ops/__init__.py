"""Plans, registered operators, their plain reference, and the binding and build of the kernels. Internal."""
