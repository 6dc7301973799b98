_target_: amnn.multipliers.logarithmic
numbers: log6_f2
precision: 4
