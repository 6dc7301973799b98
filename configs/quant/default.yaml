scheme: null # affine for unsigned operands and symmetric for signed ones, but see retrain.remap
granularity: channel
skip_zeros: false
momentum: 0.05
ranges: null # token for a transformer; elsewhere learned with the table scheme, and otherwise moving
