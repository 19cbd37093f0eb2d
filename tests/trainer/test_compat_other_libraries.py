"""Checks the private names of torchmetrics and transformers that isobatch uses, so that a failure says which broke."""

import torch
import torchmetrics
import transformers

from isobatch import _compat

# torchmetrics


def test_set_metric_state():
    source, metric = torchmetrics.SumMetric(), torchmetrics.SumMetric()
    source.update(5.0)
    _compat.set_metric_state(metric, source.metric_state, 3)
    assert (metric.compute(), metric.update_count) == (5, 3)


def test_merge_metric_state():
    source, metric = torchmetrics.MaxMetric(), torchmetrics.MaxMetric()
    source.update(5.0)
    metric.update(2.0)
    _compat.merge_metric_state(metric, source.metric_state)
    assert metric.compute() == 5


# transformers


def test_copy_encodings():
    source = transformers.BatchEncoding({}, encoding=["first", "second", "third"], n_sequences=1)
    target = transformers.BatchEncoding({})
    _compat.copy_encodings(source, target, [2, 0])
    assert target.encodings == ["third", "first"]


def test_capturing_hooks_flag():
    config = transformers.BertConfig(
        vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model = transformers.BertModel(config)
    names = set(vars(model))
    model(torch.ones(1, 2, dtype=torch.long), output_hidden_states=True)
    assert vars(model).keys() - names == {_compat.CAPTURING_HOOKS_FLAG}


def test_enable_and_disable_layer_checkpointing():
    config = transformers.BertConfig(
        vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    model, calls = transformers.BertModel(config).train(), []
    layer, tokens = model.encoder.layer[0], torch.ones(1, 2, dtype=torch.long)
    _compat.enable_layer_checkpointing(layer, lambda forward, *args: calls.append(forward) or forward(*args))
    model(tokens)
    _compat.disable_layer_checkpointing(layer)
    model(tokens)
    assert len(calls) == 1
