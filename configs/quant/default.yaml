scheme: null # the table scheme for weights where it helps; `uniform` is affine if unsigned and symmetric if signed
granularity: channel
skip_zeros: false
momentum: 0.05
ranges: null # token for a transformer; elsewhere learned with the table scheme, and otherwise moving
block: null # such as 32, with a multiplier that has numbers
