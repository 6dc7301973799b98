_target_: amnn.multipliers.shifter
bits: [5, 3]
zero: true
step: 1
fraction_bits: 0
