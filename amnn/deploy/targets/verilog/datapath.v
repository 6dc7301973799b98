// The array of dot-product units whose cost amnn estimates. The parameters are in unit_N.vh, which layer.vh includes.
//
// Each clock input is meant to come from a clock gate, so that it ticks only when its registers have work.
// Narrow operands are extended, and sums wrap, by Verilog's own rules for widths.
/* verilator lint_off WIDTH */
/* verilator lint_off DECLFILENAME */

// Adds a value from each lane to a partial sum. That is `sum_in` if weights are stationary. If outputs are, it is the
// accumulator's own value, except in a sum's `first` clock.
module accumulator (clock, first, values, sum_in, sum);
  parameter LANES = 1, VALUE_BITS = 1, VALUE_SIGNED = 0, BITS = 1, KEEPS_SUM = 0;

  input clock, first;
  input [LANES*VALUE_BITS-1:0] values;
  input [BITS-1:0] sum_in;
  output reg [BITS-1:0] sum;

  reg [BITS-1:0] total;
  integer lane;

  always @(posedge clock) begin
    total = KEEPS_SUM && !first ? sum : sum_in;
    for (lane = 0; lane < LANES; lane = lane + 1)
      if (VALUE_SIGNED) total = $signed(total) + $signed(values[lane*VALUE_BITS+:VALUE_BITS]);
      else total = total + values[lane*VALUE_BITS+:VALUE_BITS];
    sum <= total;
  end
endmodule

// The weights' register, the multipliers and the accumulator of one output channel.
module dot_product_unit (clock, weight_clock, first, x, w_in, sum_in, sum);
  `include "layer.vh"

  input clock, weight_clock, first;
  input [LANES*X_BITS-1:0] x;
  input [LANES*W_BITS-1:0] w_in;
  input [SUM_BITS-1:0] sum_in;
  output [SUM_BITS-1:0] sum;

  reg [LANES*W_BITS-1:0] w;
  wire [LANES*PRODUCT_BITS-1:0] products;

  always @(posedge weight_clock) w <= w_in;

`ifdef MULTIPLIER
  genvar lane;
  generate
    for (lane = 0; lane < LANES; lane = lane + 1) begin : lanes
      `MULTIPLIER core (
          .A(x[lane*X_BITS+:X_BITS]), .B(w[lane*W_BITS+:W_BITS]), .O(products[lane*PRODUCT_BITS+:PRODUCT_BITS]));
    end
  endgenerate
`else
  assign products = {x, w};  // the adder is a whole multiply-accumulate unit
`endif

`ifdef ADDER
  // An adder of the user's takes one product in each clock, so there is one lane.
  reg [SUM_BITS-1:0] total;
  wire [SUM_BITS-1:0] next_total;
  `ADDER adder (.A(!HOLDS_WEIGHTS && !first ? total : sum_in), .B(products), .O(next_total));
  always @(posedge clock) total <= next_total;
  assign sum = total;
`else
  accumulator #(LANES, PRODUCT_BITS, PRODUCT_SIGNED, SUM_BITS, !HOLDS_WEIGHTS) entries (
      clock, first, products, sum_in, sum);
`endif
endmodule

`ifdef THRESHOLDS
// Finds a requantized value's step among the levels, which is the number of the ascending thresholds below it. The
// step's code is then an operand of the next layer.
module comparators (output_clock, value, thresholds, step);
  `include "layer.vh"

  input output_clock;
  input signed [OUT_BITS-1:0] value;
  input [(LEVELS-1)*OUT_BITS-1:0] thresholds;
  output reg [X_BITS-1:0] step;

  reg [X_BITS-1:0] count;
  integer number;

  always @(posedge output_clock) begin
    count = 0;
    for (number = 0; number < LEVELS - 1; number = number + 1)
      count = count + ($signed(thresholds[number*OUT_BITS+:OUT_BITS]) < value);
    step <= count;
  end
endmodule
`endif

// Turns a finished sum into an output, in three clocks. Each stage reads its channel's values in the clock in which it
// works: first `zero_term` and `bias`, then `multiplier`, and then the others.
module requantizer (output_clock, sum, activation_sum, zero_term, bias, multiplier, shift, offset, low, high, out);
  `include "layer.vh"
  localparam DOUBLED_BITS = LEAST_SHIFT + SCALED_BITS;
  localparam FINER_BITS = FRACTION_BITS > 0 ? FRACTION_BITS : 0, DROPPED_BITS = FINER_BITS - FRACTION_BITS;
  localparam ROUNDED_BITS = SCALED_BITS > OUT_BITS ? SCALED_BITS : OUT_BITS + 1;

  input output_clock;
  input [SUM_BITS-1:0] sum;
  input [ACTIVATION_SUM_BITS-1:0] activation_sum;
  input signed [ZERO_TERM_BITS-1:0] zero_term;
  input signed [CORRECTED_BITS-1:0] bias;
  input signed [SCALE_BITS-1:0] multiplier;
  input [SHIFT_BITS-1:0] shift;  // less LEAST_SHIFT
  input signed [OUT_BITS-1:0] offset, low, high;
  output reg signed [OUT_BITS-1:0] out;

  reg signed [CORRECTED_BITS-1:0] corrected;
  reg signed [SCALED_BITS-1:0] scaled;

  wire signed [SUM_BITS:0] entries = {SUM_SIGNED != 0 && sum[SUM_BITS-1], sum};
  wire signed [ACTIVATION_SUM_BITS:0] activations =
      HAS_ACTIVATION_SUM ? {X_SIGNED != 0 && activation_sum[ACTIVATION_SUM_BITS-1], activation_sum} : 0;
  wire signed [DROPPED_BITS+CORRECTED_BITS-1:0] whole =
      (entries <<< FINER_BITS) + zero_term * activations + (bias <<< DROPPED_BITS);
  wire signed [DOUBLED_BITS-1:0] doubled = corrected * multiplier <<< 1;  // the last bit decides the rounding
  wire signed [SCALED_BITS-1:0] shifted = scaled >>> shift;
  wire signed [ROUNDED_BITS:0] with_half = shifted + $signed({offset, 1'b1});
  wire signed [ROUNDED_BITS-1:0] rounded = with_half[ROUNDED_BITS:1];

  always @(posedge output_clock) begin
    corrected <= whole[DROPPED_BITS+:CORRECTED_BITS];
    scaled <= doubled[DOUBLED_BITS-1:LEAST_SHIFT];
    out <= rounded < low ? low : high < rounded ? high : rounded;
  end
endmodule

// The units, with the activations' register, the activations' sum and the requantizer that they share. The edge after
// the one that takes `x_in` and `w_in` adds their products to `sums_in`. Unit 0 and lane 0 have the lowest bits.
module datapath (
    clock, weight_clock, output_clock, first, x_in, w_in, sums_in, activation_sum_in, sums, activation_sum,
    finished_sum, finished_activation_sum, zero_term, bias, multiplier, shift, offset, low, high, out);
  `include "layer.vh"

  input clock, weight_clock, output_clock, first;
  input [LANES*X_BITS-1:0] x_in;
  input [ARRAY_SIZE*LANES*W_BITS-1:0] w_in;
  input [ARRAY_SIZE*SUM_BITS-1:0] sums_in;
  input [ACTIVATION_SUM_BITS-1:0] activation_sum_in;
  output [ARRAY_SIZE*SUM_BITS-1:0] sums;
  output [ACTIVATION_SUM_BITS-1:0] activation_sum;

  input [SUM_BITS-1:0] finished_sum;
  input [ACTIVATION_SUM_BITS-1:0] finished_activation_sum;
  input [ZERO_TERM_BITS-1:0] zero_term;
  input [CORRECTED_BITS-1:0] bias;
  input [SCALE_BITS-1:0] multiplier;
  input [SHIFT_BITS-1:0] shift;
  input [OUT_BITS-1:0] offset, low, high;
  output [OUT_BITS-1:0] out;

  reg [LANES*X_BITS-1:0] x;

  always @(posedge clock) x <= x_in;

  genvar number;
  generate
    for (number = 0; number < ARRAY_SIZE; number = number + 1) begin : units
      dot_product_unit one (
          clock, weight_clock, first, x, w_in[number*LANES*W_BITS+:LANES*W_BITS],
          sums_in[number*SUM_BITS+:SUM_BITS], sums[number*SUM_BITS+:SUM_BITS]);
    end
    if (HAS_ACTIVATION_SUM) begin : with_activation_sum
      accumulator #(LANES, X_BITS, X_SIGNED, ACTIVATION_SUM_BITS, !HOLDS_WEIGHTS) activations (
          clock, first, x, activation_sum_in, activation_sum);
    end else begin : without_activation_sum
      assign activation_sum = 0;
    end
  endgenerate

  requantizer last (
      output_clock, finished_sum, finished_activation_sum, zero_term, bias, multiplier, shift, offset, low, high, out);
endmodule
