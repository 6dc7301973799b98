// The reference datapath for one output: a product each clock, and then the requantization.
// Replace it with your own. Hold the ports, or adapt the task `compute` in testbench.v.
module datapath (clock, first, last, x, w, zero_term, bias, multiplier, shift, offset, sum, out);
  `include "layer.vh"

  input clock, first, last;  // `first` and `last` mark an output's first and last tap
  input [X_BITS-1:0] x;
  input [W_BITS-1:0] w;
  input signed [31:0] zero_term, bias, multiplier, shift, offset;  // of the output's channel
  output reg signed [31:0] sum, out;  // valid after the clock edge with `last`

  wire [PRODUCT_BITS-1:0] product;
  `MULTIPLIER core (.A(x), .B(w), .O(product));

  reg [SUM_BITS-1:0] entries;  // wraps
  reg signed [31:0] activations;
  reg signed [63:0] scaled;

  always @(posedge clock) begin
    entries = (first ? 0 : entries) + {{32{PRODUCT_SIGNED && product[PRODUCT_BITS-1]}}, product};
    activations = (first ? 0 : activations) + {{32{X_SIGNED && x[X_BITS-1]}}, x};
    if (last) begin
      sum = {{32{SUM_SIGNED && entries[SUM_BITS-1]}}, entries};
      scaled = ((sum <<< FRACTION_BITS) + zero_term * activations + bias) * multiplier;
      scaled = ((scaled + (64'sd1 <<< shift >>> 1)) >>> shift) + offset;
      out = scaled < LOW ? LOW : scaled > HIGH ? HIGH : scaled;
    end
  end
endmodule
