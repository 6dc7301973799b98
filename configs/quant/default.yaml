scheme: null # affine for unsigned operands, symmetric for signed ones
granularity: channel
skip_zeros: false
momentum: 0.05
