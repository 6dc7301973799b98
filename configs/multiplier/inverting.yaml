_target_: amnn.multipliers.inverting
bits: [4, 2]
