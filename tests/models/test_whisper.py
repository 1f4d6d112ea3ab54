import json
import os
import shutil
import subprocess
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld._cli.main import main
from tensorweld._runtime.executable import Executable
from tensorweld.models import CheckpointError, Transcriber

soundfile = pytest.importorskip("soundfile", reason="it is in the models extra")
pytest.importorskip("soxr", reason="it is in the models extra")
pytest.importorskip("tokenizers", reason="it is in the models extra")

RATE = 16000  # and the tiny checkpoint's window is one second
END, START, ENGLISH, FRENCH, TRANSLATE, TRANSCRIBE, UNTIMED = range(27, 34)
GENERATION = {
    "decoder_start_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
    "no_timestamps_token_id": UNTIMED,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": ENGLISH, "<|fr|>": FRENCH},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "suppress_tokens": [1, 5, *range(START, UNTIMED)],
    "begin_suppress_tokens": [0, END],
    "max_initial_timestamp_index": 5,
    "max_length": 24,
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random checkpoint's folder."""
    torch = pytest.importorskip("torch", reason="transformers is the oracle")
    transformers = pytest.importorskip("transformers", reason="it is the oracle")
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=UNTIMED + 52,
        d_model=16,
        num_mel_bins=20,
        max_source_positions=50,
        max_target_positions=24,
        pad_token_id=END,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    model, random = transformers.WhisperForConditionalGeneration(config), np.random.default_rng(0)
    for name, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(random.normal("norm.w" in name, 0.4, weight.shape)).float()
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(20, chunk_length=1).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    (folder / "vocab.json").write_text(
        json.dumps({c: n for n, c in enumerate("Ġabcdefghijklmnopqrstuvwxyz")})
    )
    return folder


@pytest.fixture(scope="module")
def ours(tiny):
    return Transcriber(tiny)


def changed(tiny, folder, file, **settings):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((tiny / file).read_text()) | settings))
    return folder


def chord(seconds, rate=RATE):
    """Tones that swell and fade, all below 3 kHz, so that any usual rate can carry them."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    pitches = np.geomspace(90, 2900, 12)
    return (np.sin(2 * np.pi * pitches * time) * np.sin(time * pitches**0.3) ** 2).mean(1)


def their_tokens(oracle, name, samples, **options):
    _, transformers = oracle
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    long = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    inputs = extractor(
        samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **long
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    if long:
        options["return_timestamps"] = True
    return model.generate(**inputs, **options)[0].tolist()


def test_features_and_logits_match_transformers(tiny, ours, oracle):
    torch, transformers = oracle
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(tiny)
    for samples in (chord(0.001), np.zeros(99), chord(1), chord(0.7)):
        expected = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        assert_allclose(ours.features(samples), expected[0], atol=1e-4)
    theirs, ids = transformers.WhisperForConditionalGeneration.from_pretrained(tiny), range(20, 44)
    logits = theirs(expected, decoder_input_ids=torch.tensor([ids])).logits[0]
    assert_allclose(np.asarray(ours.logits(expected[0], ids)), logits, atol=5e-4)


@pytest.mark.filterwarnings("ignore:the window at")
@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({}, {}),
        ({"language": "French", "translate": True}, {"language": "fr", "task": "translate"}),
    ],
)
def test_a_long_recording_follows_timestamps_as_in_transformers(tiny, ours, oracle, options, same):
    samples = chord(10.3) * np.geomspace(1e-3, 1, 164800)  # the loudest part comes last
    assert list(ours.tokens(samples, **options)) == their_tokens(oracle, tiny, samples, **same)


@pytest.mark.filterwarnings("ignore:the window at")
@pytest.mark.parametrize(
    "settings",
    [
        {"is_multilingual": False, "forced_decoder_ids": [[1, UNTIMED]]},
        {"forced_decoder_ids": [[1, FRENCH], [2, TRANSLATE], [3, UNTIMED]]},
        {"language": "french", "task": "translate"},
    ],
)
def test_a_checkpoint_may_fix_its_language_and_task(tiny, oracle, tmp_path, settings):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    settings = GENERATION | settings
    if not settings["is_multilingual"]:
        del settings["lang_to_id"], settings["task_to_id"]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    model, samples = Transcriber(tmp_path), chord(2)
    assert list(model.tokens(samples)) == their_tokens(oracle, tmp_path, samples)
    if not settings["is_multilingual"]:
        assert model.detect_language(samples) == "en"
        for options in ({"language": "fr"}, {"translate": True}):
            with pytest.raises(tw.InputError, match="knows only English"):
                model.tokens(samples, **options)


def test_a_short_recording_needs_no_timestamps(tiny, oracle, tmp_path):
    others = [*range(3, END), *range(START, UNTIMED + 52)]  # with few words, the end comes soon
    folder = changed(tiny, tmp_path, "generation_config.json", suppress_tokens=others)
    tokens = list(Transcriber(folder).tokens(chord(0.5)))
    assert tokens and tokens == their_tokens(oracle, folder, chord(0.5))


def test_text_that_outgrows_the_room_is_not_cut_in_silence(tiny, tmp_path):
    endless = [*range(END, UNTIMED), *range(UNTIMED + 2, UNTIMED + 52)]
    model = Transcriber(changed(tiny, tmp_path, "generation_config.json", suppress_tokens=endless))
    with pytest.warns(UserWarning, match="the window at 0 s filled all 24 tokens"):
        assert len(list(model.tokens(chord(0.5)))) == 21


@pytest.mark.parametrize(
    ("container", "encoding", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_U8", 8000, 1, 0.1),
        ("WAV", "PCM_16", 44100, 2, 0.01),
        ("WAVEX", "PCM_24", 48000, 6, 0.01),
        ("WAV", "PCM_32", 11025, 1, 0.01),
        ("WAV", "FLOAT", 16000, 2, 1e-4),
        ("WAVEX", "DOUBLE", 96001, 1, 0.01),
        ("FLAC", "PCM_16", 22050, 1, 0.01),
    ],
)
def test_every_encoding_sounds_the_same(
    ours, tmp_path, container, encoding, rate, channels, tolerance
):
    samples = chord(0.8, rate)[:, None] * (np.linspace(0, 2, channels) if channels > 1 else 1)
    soundfile.write(tmp_path / "sound", samples, rate, encoding, format=container)
    expected = ours.features(chord(0.8))[:, :75]
    loud = expected > expected.max() - 0.5  # the rest is as quiet as the noise of eight bits
    for found in (ours.features(tmp_path / "sound"), ours.features(samples, rate=rate)):
        assert_allclose(found[:, :75][loud], expected[loud], atol=tolerance)


def test_a_tone_too_high_for_the_model_does_not_fold_down(ours):
    whistle = 0.3 * np.sin(2 * np.pi * 11000 * np.arange(48000) / 48000) * np.hanning(48000)
    plain = chord(1, 48000)
    found, expected = (ours.features(x, rate=48000) for x in (plain + whistle, plain))
    assert_allclose(found, expected, atol=0.01)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_header_written_to_a_pipe_is_not_taken_for_a_cut(ours, tmp_path):
    path, pipe = tmp_path / "sound.wav", tmp_path / "pipe"
    soundfile.write(path, chord(0.5), RATE)
    expected, whole = ours.features(path), path.read_bytes()
    os.mkfifo(pipe)
    for length in (b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f"):
        path.write_bytes(whole[:4] + length + whole[8:40] + length + whole[44:])
        assert_allclose(ours.features(path), expected)
        threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
        assert_allclose(ours.features(pipe), expected)


def test_memory_does_not_grow_with_the_recording(ours, monkeypatch):
    monkeypatch.setattr("tensorweld.models._spectrogram._IN_MEMORY", 1000)
    peaks = []
    for seconds in (40, 200):
        tracemalloc.start()
        ours.features(np.broadcast_to(np.float32(0.1), seconds * RATE))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[:30], "is cut short or damaged"),
        (lambda whole: whole[:1044], "is cut short: it promises 16,000 bytes, and holds 1,000"),
        (lambda whole: whole[:4] + b"\x24\0\0\0" + whole[8:40] + bytes(4), "holds no samples"),
        (lambda whole: b"Dear diary, " * 99, "is not audio"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path, capsys, spoil, cause):
    soundfile.write(tmp_path / "whole.wav", chord(0.5), RATE)
    if spoil:
        (tmp_path / "bad.wav").write_bytes(spoil((tmp_path / "whole.wav").read_bytes()))
    with pytest.raises(SystemExit, match="1"):
        main(["transcribe", str(tmp_path / "bad.wav"), "--model", str(tmp_path / "absent")])
    message = capsys.readouterr().err
    assert message.startswith(f"error: {tmp_path / 'bad.wav'}") and cause in message


@pytest.mark.parametrize("container", ["WAVEX", "RF64", "AIFF", "FLAC"])
def test_half_a_file_is_refused(ours, tmp_path, container):
    soundfile.write(path := tmp_path / "sound", chord(2), RATE, format=container)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(tw.InputError, match="is cut short"):
        ours.transcribe(path)


@pytest.mark.parametrize(
    ("audio", "options", "cause"),
    [
        (np.zeros(0), {}, "holds no samples"),
        (np.zeros(9, np.int16), {}, "floats from -1 to 1, not int16"),
        (np.zeros((2, 999)), {}, r"\[time, channels\], not \(2, 999\)"),
        (np.array([0, np.nan]), {}, "not finite"),
        (np.zeros(9), {"rate": 0}, "rate must be"),
        ("sound.wav", {"rate": 8000}, "a file gives its own"),
        (np.zeros(9), {"language": "Klingon"}, "'Klingon'; choose from en fr"),
    ],
)
def test_bad_arguments_are_refused(ours, audio, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        ours.transcribe(audio, **options)


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("config.json", "activation_function", "relu", "activation 'relu' is not supported"),
        ("config.json", "scale_embedding", True, "'scale_embedding' is not supported"),
        ("preprocessor_config.json", "dither", 0.1, "'dither' is not supported"),
        ("preprocessor_config.json", "feature_size", 80, r"features of shape \(80, 100\)"),
        ("generation_config.json", "num_beams", 5, "'num_beams' is not supported"),
        ("generation_config.json", "suppress_tokens", [999], "suppress_tokens .* below 85"),
        ("generation_config.json", "forced_decoder_ids", [[4, 7]], "forced_decoder_ids"),
        ("generation_config.json", "lang_to_id", None, "has no lang_to_id"),
    ],
)
def test_unsupported_settings_are_refused_by_name(tiny, tmp_path, file, key, value, cause):
    with pytest.raises(CheckpointError, match=cause):
        Transcriber(changed(tiny, tmp_path, file, **{key: value}))


def test_empty_lists_of_words_change_nothing(tiny, ours, tmp_path):
    folder = changed(tiny, tmp_path, "generation_config.json", bad_words_ids=[], sequence_bias=[])
    np.testing.assert_array_equal(Transcriber(folder).features(chord(1)), ours.features(chord(1)))


@pytest.mark.filterwarnings("ignore:the window at")
def test_the_command_prints_the_text(tiny, ours, tmp_path, capsys):
    soundfile.write(path := tmp_path / "sound.wav", chord(3, 22050), 22050)
    with pytest.raises(SystemExit, match="0"):
        main(["transcribe", str(path), "--model", str(tiny), "--language", "fr", "--translate"])
    tokens = ours.tokens(path, language="fr", translate=True)
    text = "".join(" abcdefghijklmnopqrstuvwxyz"[token] for token in tokens if token < END)
    assert text and capsys.readouterr().out == text.lstrip() + "\n"


@pytest.mark.filterwarnings("ignore:the window at")
def test_nothing_is_compiled_after_the_second_token(ours, monkeypatch):
    ours.logits(ours.features(chord(1)), [START, ENGLISH])
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("compiled again"))
    assert len(list(ours.tokens(chord(3)))) > 24


@pytest.mark.thorough
def test_whisper_tiny_hears_speech_as_in_transformers(oracle, downloaded, tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng makes the speech")
    name = downloaded("openai/whisper-tiny", ["model.safetensors", "tokenizer.json"])
    words = "Good morning, ladies and gentlemen. Please call me tomorrow."
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "said.wav", words], check=True)
    samples = pytest.importorskip("soxr").resample(*soundfile.read(tmp_path / "said.wav"), RATE)
    tokeniser = pytest.importorskip("tokenizers").Tokenizer.from_pretrained(name)
    text = Transcriber(name).transcribe(tmp_path / "said.wav")
    assert text == tokeniser.decode(their_tokens(oracle, name, samples)).lstrip()
    assert "Please call me tomorrow" in text
