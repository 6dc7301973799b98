_target_: amnn.adders.lower_part_or
bits: 32
lower: 4
carry: true
