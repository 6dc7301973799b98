_target_: amnn.multipliers.l_mul
numbers: float8_e4m3fn
subnormals: true
