import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld.models import ImageClassifier


def test_a_tiny_checkpoint_matches_transformers(tmp_path, oracle):
    torch, transformers = oracle
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "image_size": 12, "patch_size": 4}
    config = transformers.ViTConfig(
        num_hidden_layers=2, num_attention_heads=3, num_labels=5, **sizes
    )
    theirs = transformers.ViTForImageClassification(config).eval()
    for weight in theirs.parameters():
        weight.normal_(0, 0.5)
    theirs.save_pretrained(tmp_path)
    ours, pixels = ImageClassifier(tmp_path), torch.randn(2, 3, 12, 12)
    assert_allclose(np.asarray(ours.logits(pixels.numpy())), theirs(pixels).logits, atol=1e-4)
    with pytest.raises(tw.InputError, match=r"last axes are \(3, 12, 12\)"):
        ours.logits(np.zeros((12, 12, 3), np.float32))


@pytest.mark.parametrize(
    ("labels", "problem"),
    [(1, None), (3, None), (3, "multi_label_classification"), (2, "regression")],
)
def test_scores_are_those_of_the_pipeline(tmp_path, oracle, labels, problem):
    torch, transformers = oracle
    pillow = pytest.importorskip("PIL.Image", reason="it is in the models extra")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(
        num_hidden_layers=1, num_labels=labels, problem_type=problem, initializer_range=0.3, **sizes
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    picture = pillow.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    theirs = transformers.pipeline("image-classification", str(tmp_path))(picture)
    expected = [(x["label"], pytest.approx(x["score"], abs=1e-4)) for x in theirs]
    assert ImageClassifier(tmp_path).classify(picture) == expected


@pytest.mark.thorough
def test_vit_base_matches_transformers_from_the_picture_on(tmp_path, oracle, downloaded):
    torch, transformers = oracle
    pillow = pytest.importorskip("PIL.Image", reason="it is in the models extra")
    name = downloaded("google/vit-base-patch16-224")
    rows, columns = np.indices((300, 410))
    stripes = np.stack([rows * columns // 97, rows + columns, columns * 5], -1).astype(np.uint8)
    pillow.fromarray(stripes).save(tmp_path / "picture.png")
    processor = transformers.ViTImageProcessor.from_pretrained(name)
    pixels = torch.tensor(np.array(processor(pillow.fromarray(stripes))["pixel_values"]))
    theirs = transformers.ViTForImageClassification.from_pretrained(name).eval()
    expected, ours = theirs(pixels).logits[0], ImageClassifier(name)
    found = ours.logits(ours.preprocess(tmp_path / "picture.png"))
    assert_allclose(np.asarray(found), expected, atol=1e-3)
    ((label, chance),) = ours.classify(tmp_path / "picture.png", top=1)
    assert label == theirs.config.id2label[int(expected.argmax())]
    assert chance == pytest.approx(float(expected.softmax(0).max()), abs=1e-4)
