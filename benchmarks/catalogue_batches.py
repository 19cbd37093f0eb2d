"""Makes the random batches that the catalogue's models train on. Each has 16 rows, as a dict of keyword arguments."""

import torch

ROWS = 16
CLASSES = 5
VOCABULARY = 96
PAD, FIRST_TOKEN, LAST_TOKEN = 0, 1, 2
IGNORED = -100
TOKENS = 24
PIXELS = 64
SAMPLES = 1600
FRAMES, BANDS = 64, 16


def draw_mask(width):
    """Return a mask of rows that fill between half and all of `width`. One row is full, as after a collator."""
    lengths = torch.randint(width // 2, width + 1, (ROWS,))
    lengths[lengths.argmax()] = width
    return torch.arange(width) < lengths[:, None]


def draw_classes(*shape):
    return torch.randint(CLASSES, (ROWS, *shape))


def draw_text(width=TOKENS):
    mask = draw_mask(width)
    tokens = torch.randint(LAST_TOKEN + 1, VOCABULARY, (ROWS, width))
    tokens[:, 0] = FIRST_TOKEN
    tokens[torch.arange(ROWS), mask.sum(1) - 1] = LAST_TOKEN
    return {"input_ids": tokens.where(mask, PAD), "attention_mask": mask.long()}


def draw_transcripts(width):
    tokens = torch.randint(LAST_TOKEN + 1, VOCABULARY, (ROWS, width))
    return tokens.where(draw_mask(width), IGNORED)


def draw_images():
    return {"pixel_values": torch.randn(ROWS, 3, PIXELS, PIXELS)}


def draw_waveforms():
    mask = draw_mask(SAMPLES)
    return {"input_values": torch.randn(ROWS, SAMPLES) * mask, "attention_mask": mask.long()}


def draw_spectrograms():
    mask = draw_mask(FRAMES)
    return {"input_features": torch.randn(ROWS, FRAMES, BANDS) * mask[..., None], "attention_mask": mask.long()}


def draw_speech(model):
    """Return waveforms or spectrograms, whichever the model reads."""
    if model.config.model_type == "whisper":
        return {"input_features": draw_spectrograms()["input_features"].mT.contiguous()}
    if model.config.model_type == "audio-spectrogram-transformer":
        return {"input_values": draw_spectrograms()["input_features"]}
    return draw_waveforms() if model.main_input_name == "input_values" else draw_spectrograms()


def draw_next_tokens(model):
    text = draw_text()
    return text | {"labels": text["input_ids"].where(text["attention_mask"].bool(), IGNORED)}


def draw_masked_tokens(model):
    text = draw_text()
    is_hidden = (torch.rand(ROWS, TOKENS) < 0.25) & text["attention_mask"].bool()
    tokens = text["input_ids"]
    return text | {"input_ids": tokens.where(~is_hidden, VOCABULARY - 1), "labels": tokens.where(is_hidden, IGNORED)}


def draw_translations(model):
    return draw_text() | {"labels": draw_transcripts(20)}


def draw_text_classes(model):
    return draw_text() | {"labels": draw_classes()}


def draw_token_classes(model):
    text = draw_text()
    return text | {"labels": draw_classes(TOKENS).where(text["attention_mask"].bool(), IGNORED)}


def draw_image_classes(model):
    return draw_images() | {"labels": draw_classes()}


def draw_pixel_classes(model):
    return draw_images() | {"labels": draw_classes(PIXELS, PIXELS)}


def draw_boxes(model):
    """Return images with one to three boxes each, as centre and size in fractions of the image."""
    labels = [
        {"class_labels": torch.randint(CLASSES, (count,)), "boxes": 0.25 + 0.25 * torch.rand(count, 4)}
        for count in torch.randint(1, 4, (ROWS,)).tolist()
    ]
    return draw_images() | {"labels": labels}


def draw_video_classes(model):
    return {"pixel_values": torch.randn(ROWS, 4, 3, PIXELS, PIXELS), "labels": draw_classes()}


def draw_captioned_images(model):
    return draw_text() | draw_images() | {"return_loss": True}


def draw_speech_classes(model):
    return draw_speech(model) | {"labels": draw_classes()}


def draw_transcribed_speech(model):
    # CTC needs no more labels than frames, and some encoders keep only one frame in eight.
    return draw_speech(model) | {"labels": draw_transcripts(4)}
