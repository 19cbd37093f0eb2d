"""Lists the catalogue's models, one for each family, and divides them into two halves.

The names are written out, so that a new release of either library cannot move a model from one half to the other. They
were chosen for a variety of layers and losses before isobatch had run on any of them. Never drop or move one for how
isobatch does on it.

A family is left out if plain Lightning cannot train it once the builder has shrunk it, or if activations are then less
than a third of its memory. A timm family is also left out if a plain fit takes more than about 0.6 s on one core. Of
those that remain, these are a sample that avoids close relatives.
"""

from dataclasses import dataclass

FAMILIES = {
    "causal-lm": """
        bitnet bloom ctrl diffllama doge falcon gemma2 gpt2 gpt_neox hrm_text llama opt xlnet
        deepseek_v4 ernie4_5_moe gpt_oss jetmoe llama4_text minimax mixtral phimoe
        jamba kimi_linear lfm2 mamba nemotron_h qwen3_next recurrent_gemma rwkv zamba2
    """,
    "masked-lm": "albert bert convbert deberta-v2 esm fnet funnel longformer mobilebert modernbert nystromformer xlm",
    "seq2seq": "bart led nllb-moe pegasus_x prophetnet switch_transformers t5",
    "text-class": "gptj roformer squeezebert tapas",
    "token-class": "ibert layoutlm luke mpnet",
    "image-class": "dinov2 mobilenet_v1",
    "segmentation": "segformer upernet",
    "detection": "deformable_detr detr rt_detr yolos",
    "video-class": "timesformer videomae",
    "contrastive": "blip clip siglip",
    "audio-class": "audio-spectrogram-transformer hubert wavlm",
    "ctc": "data2vec-audio parakeet_ctc sew-d wav2vec2-conformer",
    "speech-seq2seq": "moonshine speech_to_text speecht5 whisper",
    # One variant from each of these modules of timm.
    "timm": """
        beit_base_patch16_224 caformer_s18 cait_xxs24_224 convmixer_768_32 convnext_atto cpubone_nano
        cs3darknet_focus_s cspnext_tiny densenet121 dpn68 efficientformerv2_s0 efficientvim_m1 efficientvit_b0
        efficientvit_m0 emo_1m ese_vovnet19b_slim_dw eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf
        gcvit_tiny ghostnet_050 gmlp_ti16_224 hgnetv2_b0 inception_next_atto lcnet_035 legacy_seresnet18
        mambaout_femto mobilenetv2_035 mobilevit_xxs nest_small pit_ti_224 pvt_v2_b0 regnetx_004_tv repghostnet_050
        repvit_m1 resnet10t sequencer2d_l shvit_s1 skresnet18 starnet_s050 swiftformer_xs swinv2_cr_tiny_224
        tiny_vit_5m_224 tinynext_s tnt_s_legacy_patch16_224 twins_svt_small visformer_tiny vit_tiny_patch16_224
        volo_d1_224 xcit_nano_12_p8_224
    """,
}
"""The names for each task. The lines of causal-lm are dense models, mixtures of experts, and recurrent or hybrid."""

SETTINGS = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}
"""Config fields without which two layers would not include the family's attention or its experts."""


@dataclass(frozen=True)
class Entry:
    task: str
    name: str

    @property
    def settings(self):
        return SETTINGS.get(self.name, {})


ENTRIES = [Entry(task, name) for task, names in FAMILIES.items() for name in names.split()]
HALVES = {"first": ENTRIES[::2], "second": ENTRIES[1::2], "both": ENTRIES}
