// Checks one layer. Run it inside the layer's folder, which holds layer.vh and the memory files.
// It compares the multiplier with its table on every pair, the weights with their checksum, and then every sum and
// output of the datapath with the golden vectors.
module testbench;
  `include "layer.vh"
  localparam GROUP_CHANNELS = CHANNELS / GROUPS, TAPS = GROUP_CHANNELS * KERNEL_HEIGHT * KERNEL_WIDTH;
  localparam RESULTS = IMAGES * OUTPUTS * OUT_HEIGHT * OUT_WIDTH, PAIRS = 1 << (X_BITS + W_BITS);

  reg [PRODUCT_BITS-1:0] products[0:PAIRS-1];
  reg [X_BITS-1:0] inputs[0:IMAGES*CHANNELS*HEIGHT*WIDTH-1];
  reg [W_BITS-1:0] weights[0:OUTPUTS*TAPS-1];
  reg [31:0] zero_terms[0:OUTPUTS-1], biases[0:OUTPUTS-1], multipliers[0:OUTPUTS-1];
  reg [31:0] shifts[0:OUTPUTS-1], offsets[0:OUTPUTS-1];
  reg signed [31:0] sums[0:RESULTS-1], outputs[0:RESULTS-1];

  reg clock = 0, first, last;
  reg [X_BITS-1:0] x, a;
  reg [W_BITS-1:0] w, b;
  reg [30:0] checksum = 0;
  wire [PRODUCT_BITS-1:0] product;
  wire signed [31:0] sum, out;
  integer n, image, channel, row, column;

  `MULTIPLIER alone (.A(a), .B(b), .O(product));
  datapath tested (
      .clock(clock), .first(first), .last(last), .x(x), .w(w), .zero_term(zero_terms[channel]), .bias(biases[channel]),
      .multiplier(multipliers[channel]), .shift(shifts[channel]), .offset(offsets[channel]), .sum(sum), .out(out));

  // Feeds the taps of the output at (image, channel, row, column).
  task compute;
    integer tap, plane, i, j;
    begin
      tap = 0;
      plane = image * CHANNELS + channel / (OUTPUTS / GROUPS) * GROUP_CHANNELS;
      repeat (GROUP_CHANNELS) begin
        for (i = 0; i < KERNEL_HEIGHT; i = i + 1)
          for (j = 0; j < KERNEL_WIDTH; j = j + 1) begin
            x = inputs[(plane*HEIGHT+row*STRIDE_Y+i*DILATION_Y)*WIDTH+column*STRIDE_X+j*DILATION_X];
            w = weights[channel*TAPS+tap];
            first = tap == 0;
            last = tap == TAPS - 1;
            tap = tap + 1;
            #1 clock = 1;
            #1 clock = 0;
          end
        plane = plane + 1;
      end
    end
  endtask

  initial begin
    $readmemh(`TABLE, products);
    $readmemh("inputs.hex", inputs);
    $readmemh("weights.hex", weights);
    $readmemh("zero_terms.hex", zero_terms);
    $readmemh("bias.hex", biases);
    $readmemh("multiplier.hex", multipliers);
    $readmemh("shift.hex", shifts);
    $readmemh("offset.hex", offsets);
    $readmemh("sums.hex", sums);
    $readmemh("outputs.hex", outputs);

    for (n = 0; n < PAIRS; n = n + 1) begin
      {a, b} = n;
      #1 if (product !== products[n]) $fatal(1, "FAIL: the multiplier gives %h for %h and %h, not %h", product, a, b, products[n]);
    end

    n = 0;
    for (image = 0; image < IMAGES; image = image + 1)
      for (channel = 0; channel < OUTPUTS; channel = channel + 1)
        for (row = 0; row < OUT_HEIGHT; row = row + 1)
          for (column = 0; column < OUT_WIDTH; column = column + 1) begin
            compute;
            if (sum !== sums[n] || out !== outputs[n] || ^{sum, out} === 1'bx)
              $fatal(1, "FAIL at image %0d, channel %0d, row %0d, column %0d: sum %0d and output %0d, not %0d and %0d",
                     image, channel, row, column, sum, out, sums[n], outputs[n]);
            n = n + 1;
          end

    // The example may hide a wrong weight, such as one that meets only zeros.
    for (n = 0; n < OUTPUTS * TAPS; n = n + 1) checksum = checksum + weights[n] * (2 * n + 1);
    if (checksum !== WEIGHT_CHECKSUM) $fatal(1, "FAIL: the weights are not the exported ones");
    $display("PASS: %0d outputs", RESULTS);
  end
endmodule
