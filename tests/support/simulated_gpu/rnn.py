"""Stands in for CUDA's fused RNN cells, which the CPU lacks. The last result of each is an unused workspace."""


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    reset, update, _ = (input_gates + hidden_gates).sigmoid().chunk(3, 1)
    candidate = (input_gates.chunk(3, 1)[2] + reset * hidden_gates.chunk(3, 1)[2]).tanh()
    return candidate + update * (hidden - candidate), hidden.new_empty(0)


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    write, forget, candidate, read = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)
