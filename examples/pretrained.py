"""Real models to scan, with two input sizes each. Requires transformers. Most download weights.

opparity scan examples/pretrained.py:resnet
"""

import torch
import transformers as hf


def make_image_inputs(*sizes):
    return [
        {"pixel_values": torch.randn(batch, 3, height, width)} for batch, height, width in sizes
    ]


def make_token_inputs(**extra_inputs):
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), **extra_inputs}
        for ids in (torch.randint(100, 20_000, shape) for shape in ((2, 16), (3, 11)))
    ]


def resnet18():
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return hf.ResNetForImageClassification(config), make_image_inputs((2, 224, 224), (3, 160, 192))


def resnet():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, make_image_inputs((2, 224, 224), (3, 160, 192))


def upernet():
    stages = ["stage1", "stage2", "stage3", "stage4"]
    backbone = hf.ConvNextConfig(hidden_sizes=[96, 192, 384, 768], out_features=stages)
    config = hf.UperNetConfig(backbone_config=backbone, use_auxiliary_head=False)
    return hf.UperNetForSemanticSegmentation(config), make_image_inputs(
        (1, 192, 192), (1, 224, 160)
    )


def detr():
    backbone = hf.ResNetConfig(out_features=["stage4"])
    model = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone))
    return model, make_image_inputs((1, 192, 256), (1, 224, 160))


def dinov2():
    model = hf.AutoModel.from_pretrained("facebook/dinov2-small")
    return model, make_image_inputs((2, 224, 224), (3, 140, 168))


def vit():
    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, make_image_inputs((2, 224, 224), (3, 224, 224))


def minilm():
    return hf.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2"
    ), make_token_inputs()


def distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, make_token_inputs(use_cache=False)


def distilgpt2_float16():
    model, input_sets = distilgpt2()
    return model.half(), input_sets


def smollm_float16():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16), make_token_inputs(
        use_cache=False
    )


def t5():
    input_sets = make_token_inputs(use_cache=False)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return model, [
        inputs | {"decoder_input_ids": inputs["input_ids"][:, :-4].clone()} for inputs in input_sets
    ]


def whisper():
    input_sets = [
        {
            "input_features": torch.randn(1, 80, 3000),
            "decoder_input_ids": torch.randint(50_000, (1, length)),
            "use_cache": False,
        }
        for length in (4, 7)
    ]
    return hf.AutoModel.from_pretrained("openai/whisper-tiny"), input_sets


def wav2vec2():
    model = hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return model, [{"input_values": torch.randn(1, length)} for length in (16_000, 12_345)]
