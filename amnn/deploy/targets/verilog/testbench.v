// Checks one layer. Run it inside the layer's folder, which holds layer.vh and the memory files.
//
// It compares a multiplier with its table on every pair of inputs, and the weights with their checksum. It also plays
// the array's controller and memories, and compares every sum and output of the datapath with the golden vectors.
/* verilator lint_off WIDTH */
module testbench;
  `include "layer.vh"
  localparam GROUP_CHANNELS = CHANNELS / GROUPS, GROUP_OUTPUTS = OUTPUTS / GROUPS;
  localparam KERNEL = KERNEL_HEIGHT * KERNEL_WIDTH, TAPS = GROUP_CHANNELS * KERNEL, SLICES = (TAPS + LANES - 1) / LANES;
  localparam PIXELS = OUT_HEIGHT * OUT_WIDTH, POSITIONS = IMAGES * PIXELS, RESULTS = OUTPUTS * POSITIONS;
  localparam TILE = HOLDS_WEIGHTS ? REUSE : 1;
  localparam FINER = FRACTION_BITS - LAYER_FRACTION_BITS;  // the unit may have more fraction bits than this layer needs
  localparam STAGES = 3, HALF_PERIOD = 5000000;

  reg [X_BITS-1:0] inputs[0:IMAGES*CHANNELS*HEIGHT*WIDTH-1];
  reg [W_BITS-1:0] weights[0:OUTPUTS*TAPS-1];
  reg signed [31:0] zero_terms[0:OUTPUTS-1], biases[0:OUTPUTS-1], multipliers[0:OUTPUTS-1];
  reg signed [31:0] shifts[0:OUTPUTS-1], offsets[0:OUTPUTS-1];
  reg signed [GOLDEN_SUM_BITS-1:0] golden_sums[0:RESULTS-1];
  reg signed [31:0] golden_outputs[0:RESULTS-1];
  reg [SUM_BITS-1:0] stored_sums[0:RESULTS-1];
  reg [ACTIVATION_SUM_BITS-1:0] stored_activation_sums[0:GROUPS*POSITIONS-1];

  reg clock = 0, weight_clock = 0, output_clock = 0, first = 0;
  reg [LANES*X_BITS-1:0] x_in = 0, next_x;
  reg [ARRAY_SIZE*LANES*W_BITS-1:0] w_in = 0, next_w = 0;
  reg [ARRAY_SIZE*SUM_BITS-1:0] sums_in = 0, next_sums = 0;
  reg [ACTIVATION_SUM_BITS-1:0] activation_sum_in = 0, finished_activation_sum = 0;
  reg [SUM_BITS-1:0] finished_sum = 0;
  reg [ZERO_TERM_BITS-1:0] zero_term = 0;
  reg [CORRECTED_BITS-1:0] bias = 0;
  reg [SCALE_BITS-1:0] multiplier = 0;
  reg [SHIFT_BITS-1:0] shift = 0;
  reg [OUT_BITS-1:0] offset = 0, low = LOW, high = HIGH;
  wire [ARRAY_SIZE*SUM_BITS-1:0] sums;
  wire [ACTIVATION_SUM_BITS-1:0] activation_sum;
  wire signed [OUT_BITS-1:0] out;

  datapath tested (
      .clock(clock), .weight_clock(weight_clock), .output_clock(output_clock), .first(first), .x_in(x_in), .w_in(w_in),
      .sums_in(sums_in), .activation_sum_in(activation_sum_in), .sums(sums), .activation_sum(activation_sum),
      .finished_sum(finished_sum), .finished_activation_sum(finished_activation_sum), .zero_term(zero_term),
      .bias(bias), .multiplier(multiplier), .shift(shift), .offset(offset), .low(low), .high(high), .out(out));

  // Returns where a result lies in the golden vectors.
  function integer place(input integer channel, input integer position);
    place = (position / PIXELS * OUTPUTS + channel) * PIXELS + position % PIXELS;
  endfunction

  // Returns the code that a tap meets at a position. A lane without a tap gets 0.
  function [X_BITS-1:0] activation(input integer group, input integer position, input integer tap);
    integer plane, row, column;
    begin
      plane = position / PIXELS * CHANNELS + group * GROUP_CHANNELS + tap / KERNEL;
      row = position % PIXELS / OUT_WIDTH * STRIDE_Y + tap % KERNEL / KERNEL_WIDTH * DILATION_Y;
      column = position % OUT_WIDTH * STRIDE_X + tap % KERNEL_WIDTH * DILATION_X;
      activation = tap < TAPS ? inputs[(plane*HEIGHT+row)*WIDTH+column] : 0;
    end
  endfunction

`ifdef TABLE
  localparam PAIRS = 1 << (X_BITS + W_BITS);
  reg [PRODUCT_BITS-1:0] products[0:PAIRS-1];
  reg [X_BITS-1:0] a = 0;
  reg [W_BITS-1:0] b = 0;
  wire [PRODUCT_BITS-1:0] product;
  `MULTIPLIER alone (.A(a), .B(b), .O(product));

  task check_multiplier;
    integer pair;
    begin
      $readmemh(`TABLE, products);
      for (pair = 0; pair < PAIRS; pair = pair + 1) begin
        a = pair >> W_BITS;
        b = pair;
        #1;
        if (product !== products[pair])
          $fatal(1, "FAIL: the multiplier gives %h for %h and %h, not %h", product, a, b, products[pair]);
      end
    end
  endtask
`endif

`ifdef THRESHOLDS
  reg signed [31:0] threshold_words[0:LEVELS-2], compared[0:COMPARED-1];
  reg [X_BITS-1:0] step_codes[0:LEVELS-1], compared_codes[0:COMPARED-1];
  reg [(LEVELS-1)*OUT_BITS-1:0] thresholds = 0;
  reg signed [OUT_BITS-1:0] value = 0;
  wire [X_BITS-1:0] step;
  comparators levels (.output_clock(output_clock), .value(value), .thresholds(thresholds), .step(step));

  // Turns the values from which the layer's input was made into its codes.
  localparam MOST_VALUE = (1 << (OUT_BITS - 1)) - 1, LEAST_VALUE = -MOST_VALUE - 1;
  task check_thresholds;
    integer n;
    begin
      $readmemh("thresholds.hex", threshold_words);
      $readmemh("step_codes.hex", step_codes);
      $readmemh("compared.hex", compared);
      $readmemh("compared_codes.hex", compared_codes);
      for (n = 0; n < LEVELS - 1; n = n + 1) thresholds[n*OUT_BITS+:OUT_BITS] = threshold_words[n];
      for (n = 0; n < COMPARED; n = n + 1) begin
        value = compared[n] > MOST_VALUE ? MOST_VALUE : compared[n] < LEAST_VALUE ? LEAST_VALUE : compared[n];
        #HALF_PERIOD output_clock = 1;
        #HALF_PERIOD output_clock = 0;
        if (step_codes[step] !== compared_codes[n])
          $fatal(1, "FAIL: the value %0d gets the code %h, not %h", value, step_codes[step], compared_codes[n]);
      end
    end
  endtask
`endif

  // The example may hide a wrong weight, such as one that meets only zeros.
  task check_weights;
    integer n;
    reg [30:0] checksum;
    begin
      checksum = 0;
      for (n = 0; n < OUTPUTS * TAPS; n = n + 1) checksum = checksum + weights[n] * (2 * n + 1);
      if (checksum !== WEIGHT_CHECKSUM) $fatal(1, "FAIL: the weights are not the exported ones");
    end
  endtask

  // The operands that are in the registers belong to this many units, from this channel on, at this position.
  integer busy_units = 0, busy_channel = 0, busy_position = 0;

  // Gives one clock, and stores the sums of the operands that were in the registers.
  task tick(input takes_weights);
    integer number;
    begin
      #HALF_PERIOD;
      clock = 1;
      weight_clock = takes_weights;
      #HALF_PERIOD;
      clock = 0;
      weight_clock = 0;
      for (number = 0; number < busy_units; number = number + 1)
        stored_sums[place(busy_channel+number, busy_position)] = sums[number*SUM_BITS+:SUM_BITS];
      if (busy_units > 0) stored_activation_sums[busy_channel/GROUP_OUTPUTS*POSITIONS+busy_position] = activation_sum;
    end
  endtask

  // Runs one slice of the taps at one position, in the units from `channel` on.
  task feed(input integer channel, input integer units, input integer slice, input integer position, input is_new);
    integer number, lane, tap, group;
    begin
      group = channel / GROUP_OUTPUTS;
      for (lane = 0; lane < LANES; lane = lane + 1) begin
        tap = slice * LANES + lane;
        next_x[lane*X_BITS+:X_BITS] = activation(group, position, tap);
        for (number = 0; is_new && number < units; number = number + 1)
          next_w[(number*LANES+lane)*W_BITS+:W_BITS] = tap < TAPS ? weights[(channel+number)*TAPS+tap] : 0;
      end
      x_in = next_x;
      w_in = next_w;
      tick(is_new);

      busy_units = units;
      busy_channel = channel;
      busy_position = position;
      first = slice == 0;
      // A sum starts at minus what the lanes without a tap will add.
      if (first || HOLDS_WEIGHTS) begin
        for (number = 0; number < units; number = number + 1)
          next_sums[number*SUM_BITS+:SUM_BITS] =
              first ? (TAPS - SLICES * LANES) * IDLE_PRODUCT : stored_sums[place(channel+number, position)];
        sums_in = next_sums;
        activation_sum_in = first ? 0 : stored_activation_sums[group*POSITIONS+position];
      end
    end
  endtask

  task multiply;
    integer channel, units, start, slice, position;
    begin
      for (channel = 0; channel < OUTPUTS; channel = channel + units) begin
        units = GROUP_OUTPUTS - channel % GROUP_OUTPUTS;
        if (units > ARRAY_SIZE) units = ARRAY_SIZE;
        for (start = 0; start < POSITIONS; start = start + TILE)
          for (slice = 0; slice < SLICES; slice = slice + 1)
            for (position = start; position < start + TILE && position < POSITIONS; position = position + 1)
              feed(channel, units, slice, position, position == start);
      end
      tick(0);
    end
  endtask

  task check_result(input integer channel, input integer position);
    reg signed [GOLDEN_SUM_BITS-1:0] sum;
    integer n;
    begin
      n = place(channel, position);
      if (SUM_SIGNED) sum = $signed(stored_sums[n]);
      else sum = stored_sums[n];
      if (sum !== golden_sums[n] || out !== golden_outputs[n])
        $fatal(1, "FAIL at image %0d, channel %0d, row %0d, column %0d: sum %0d and output %0d, not %0d and %0d",
               position / PIXELS, channel, position % PIXELS / OUT_WIDTH, position % OUT_WIDTH,
               sum, out, golden_sums[n], golden_outputs[n]);
    end
  endtask

  // Sends the sums through the requantizer, channel by channel. Each stage is one result behind the one before it.
  task requantize;
    integer n, channel;
    for (n = 0; n < RESULTS + STAGES - 1; n = n + 1) begin
      if (n < RESULTS) begin
        channel = n / POSITIONS;
        finished_sum = stored_sums[place(channel, n%POSITIONS)];
        finished_activation_sum = stored_activation_sums[channel/GROUP_OUTPUTS*POSITIONS+n%POSITIONS];
        zero_term = zero_terms[channel] <<< FINER;
        bias = biases[channel] <<< FINER;
      end
      if (n >= 1 && n <= RESULTS) multiplier = multipliers[(n-1)/POSITIONS];
      if (n >= 2) begin
        shift = shifts[(n-2)/POSITIONS] + FINER - LEAST_SHIFT;
        offset = offsets[(n-2)/POSITIONS];
      end
      #HALF_PERIOD output_clock = 1;
      #HALF_PERIOD output_clock = 0;
      if (n >= 2) check_result((n - 2) / POSITIONS, (n - 2) % POSITIONS);
    end
  endtask

  initial begin
    $readmemh("inputs.hex", inputs);
    $readmemh("weights.hex", weights);
    $readmemh("zero_terms.hex", zero_terms);
    $readmemh("bias.hex", biases);
    $readmemh("multiplier.hex", multipliers);
    $readmemh("shift.hex", shifts);
    $readmemh("offset.hex", offsets);
    $readmemh("sums.hex", golden_sums);
    $readmemh("outputs.hex", golden_outputs);

`ifdef TABLE
    check_multiplier;
`endif
`ifdef THRESHOLDS
    check_thresholds;
`endif
    multiply;
    requantize;
    check_weights;
    $display("PASS: %0d outputs", RESULTS);
    $finish;
  end
endmodule
