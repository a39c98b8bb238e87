import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from narrowcast.data.images import decode
from narrowcast.data.summary import Guess
from narrowcast.errors import DataError, LimitError
from narrowcast.errors.wording import aside
from narrowcast.inputs.packing import packed_dataset
from tests.data.helpers import (
    admit,
    as_lists,
    in_folder,
    signature,
    value,
    whole_batch,
    write,
    zipped,
)

MODEL = signature(value("pixels", ["batch", 3, 4, 4]))
ANY_SIZE = signature(value("pixels", ["batch", 3, "height", "width"]))
RED, BLUE = (255, 0, 0), (0, 0, 255)


def plain(colour, size=(4, 4), mode="RGB"):
    return Image.new(mode, size, colour)


def halves(size=(8, 4)):
    """Red on the left and blue on the right."""
    image = plain(BLUE, size)
    image.paste(RED, (0, 0, size[0] // 2, size[1]))
    return image


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def twice(tmp_path, image, **others):
    return write(tmp_path / "data", {"a.png": image, "b.png": image, **others})


def first(dataset, name="pixels"):
    return next(dataset.batches([0], 1)).feed[name][0]


def test_class_folders_in_a_zip_from_a_mac(tmp_path, read):
    files = {
        "pets/dog/1.png": plain(RED),
        "pets/cat/2.JPG": encoded(plain(BLUE, (9, 9)), "JPEG"),
        "pets/.DS_Store": b"\0",
        "__MACOSX/pets/dog/._1.png": b"\0",
    }
    dataset = read(zipped(write(tmp_path / "data", files), tmp_path / "upload"), MODEL)
    batch = whole_batch(dataset)
    assert [dataset.name(0), dataset.name(1)] == ["pets/cat/2.JPG", "pets/dog/1.png"]
    assert batch.labels.tolist() == [0, 1]
    np.testing.assert_allclose(batch.feed["pixels"].mean((2, 3)), [[0, 0, 1], [1, 0, 0]], atol=0.01)


@pytest.mark.parametrize(
    ("folders", "others", "labels"),
    [
        (("7", "10"), {}, [7, 10]),
        (
            ("great_white_shark", "tench"),
            {"classes.txt": "tench, Tinca tinca\nx\ngreat white shark"},
            [2, 0],
        ),
        (("train", "val"), {}, None),
    ],
)
def test_what_folder_names_mean(tmp_path, read, folders, others, labels):
    files = {f"{folder}/a.png": plain(RED) for folder in folders} | others
    found = whole_batch(read(write(tmp_path, files), MODEL)).labels
    assert labels == (None if found is None else found.tolist())


@pytest.mark.parametrize(
    "labels",
    [
        {"labels.csv": "file,label\nb.png,0\na.png,1\n"},
        {"labels.csv": "\ufeffMy labels\r\n\r\nClass;Image\r\n1;A.PNG\r\n0;b.png\r\n"},
        {"labels.csv": "C:\\photos\\img\\a.png,dog\nC:\\photos\\img\\b.png,cat\n"},
        {"labels.txt": "img/a.png 1\nimg/b.png 0\nimg/gone.png 1\n"},
        {"labels.csv": ",file,breed\n0,b.png,0\n1,a.png,1\n"},
        {"labels.txt": "a.png sheep dog\nb.png cat\n"},
        {"labels.json": {"a": 1, "b": 0}},
        {"metadata.jsonl": '{"file": "a.png", "label": 1}\n{"file": "b.png", "label": 0}'},
        {"val.tsv": "id\tbreed\na\t1\nb\t0\n"},
    ],
)
def test_labels_files(tmp_path, read, labels):
    folder = write(tmp_path, {"img/a.png": plain(RED), "img/b.png": plain(BLUE), **labels})
    assert whole_batch(read(folder, MODEL)).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,label\na.png,1\n", r'no label for "b.png"'),
        ("a.png,1\nb.png,0\na.png,0\n", "a.png differently on line 1 and line 3"),
        ("cat\ndog\n", "no column of file names"),
    ],
)
def test_faulty_labels_files(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        admit(twice(tmp_path, plain(RED), **{"labels.csv": content}), MODEL)


NUMBERED = {f"{number}.png": plain(RED) for number in range(3)}


@pytest.mark.parametrize(
    "content",
    [
        ",file,label\n0,2.png,0\n1,0.png,1\n2,1.png,1\n",
        ",id,label\n0,2,0\n1,0,1\n2,1,1\n",
        "row,picture,label\n0,2.png,0\n1,0.png,1\n2,1.png,1\n",
        "0,2.png,0\n1,0.png,1\n2,1.png,1\n",
    ],
)
def test_row_numbers_are_not_the_names_of_numbered_images(tmp_path, read, content):
    folder = write(tmp_path, {**NUMBERED, "labels.csv": content})
    column = "label" if "label" in content else "3"
    assert whole_batch(read(folder, MODEL, label_column=column)).labels.tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("csv", "row,no,label\n0,2,0\n1,0,1\n2,1,1\n", '"row", "no" of labels.csv could each'),
        ("csv", ",file,label\n0,2.png,0\n1,0.png,1\n2,9.png,1\n", 'no label for "1.png"'),
        ("csv", ",file,label\n0,2.jpg,0\n1,0.jpg,1\n2,1.jpg,1\n", "no column of file names"),
        ("json", '{"0": 1, "1": 0, "2": 0, "0": 0}', "0.png differently on entry 1 and entry 4"),
    ],
)
def test_a_doubtful_join_is_refused(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        admit(write(tmp_path, {**NUMBERED, f"labels.{name}": content}), MODEL)


def test_names_with_spaces_in_a_list_and_its_spare_rows(tmp_path, read):
    files = dict.fromkeys(("a.png", "a (2).png", "Copy of a.png"), plain(RED))
    listing = "a.png 0\na (2).png 1\ngone (3).png 0\nCopy of a.png 1\n"
    dataset = read(write(tmp_path, {**files, "labels.txt": listing}), MODEL)
    assert whole_batch(dataset).labels.tolist() == [1, 1, 0]
    assert dataset.notes[-1].endswith("were left out: line 3.")


@pytest.mark.parametrize(
    ("others", "labels", "note"),
    [
        (["dog/3.jfif", "dog/4.jpe"], [0, 1, 1, 1], "the folders' names."),
        (["cover.jpg"], [0, 1], "outside the class folders were left out (“cover.jpg”)."),
        (["dog/more/3.jpg"], [0, 1, 1], "class of the folder above (“dog/more/3.jpg”)."),
        (["dog/3.heic", "dog/4"], [0, 1], "2 of the data's files (“dog/3.heic, dog/4”)."),
        (["a.jpg", "b.jpg"], None, "at another depth (“a.jpg, b.jpg”)."),
    ],
)
def test_each_file_among_class_folders_is_a_sample_or_named(tmp_path, read, others, labels, note):
    files = dict.fromkeys(["cat/1.jpg", "dog/2.jpg", *others], encoded(plain(RED), "JPEG"))
    dataset = read(write(tmp_path, files), MODEL)
    assert as_lists(whole_batch(dataset))[1] == labels
    assert any(each.endswith(note) for each in dataset.notes)
    is_whole = labels is not None and len(labels) == len(files)
    assert is_whole != any(each.endswith(note) for each in admit(tmp_path, MODEL).warnings)


def test_classes_above_a_further_folder_are_not_dropped_quietly(tmp_path):
    files = dict.fromkeys(("cat/images/1.png", "dog/images/2.png"), plain(RED))
    _, warning = admit(write(tmp_path, files), MODEL).warnings
    assert warning.endswith("lie in further folders (“cat/images/1.png”).")


def test_each_split_may_have_its_own_table(tmp_path, read):
    files = dict.fromkeys(("test/0.png", "test/1.png", "train/0.png"), plain(RED))
    files["test/metadata.csv"] = "file_name,label\n1.png,0\n0.png,1\n"
    files["train/metadata.csv"] = "label,file_name\n0,0.png\n1,1.png\n"
    assert whole_batch(read(write(tmp_path, files), MODEL)).labels.tolist() == [1, 0, 0]
    _, warning = admit(tmp_path, MODEL).warnings
    assert warning.startswith("Rows of train/metadata.csv") and warning.endswith("line 3.")


def test_a_mac_does_not_mark_the_encoding_of_its_names(tmp_path, read):
    files = {"bee/1.png": plain(RED), "ca___/1.png": plain(RED), "classes.txt": "caé\nbee"}
    path = zipped(write(tmp_path / "data", files), tmp_path / "upload")
    path.write_bytes(path.read_bytes().replace(b"ca___", "cae\u0301".encode()))
    assert whole_batch(read(path, MODEL)).labels.tolist() == [1, 0]


def test_twelve_bits_in_a_16_bit_file_span_black_to_white(tmp_path, read):
    files = {"a.png": plain(51 << 4, mode="I;16"), "b.png": plain(4095, mode="I;16")}
    dataset = read(write(tmp_path, files), MODEL)
    np.testing.assert_allclose(whole_batch(dataset).feed["pixels"].mean((1, 2, 3)), [0.2, 1], 1e-5)
    assert dataset.notes[-1].endswith('4,095 is white in 16-bit images: "a.png", "b.png".')


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_float_tiff_spans_black_to_white(tmp_path, read, white):
    files = {"a.tif": plain(0.2 * white, mode="F"), "b.tif": plain(white, mode="F")}
    dataset = read(write(tmp_path, files), MODEL)
    np.testing.assert_allclose(whole_batch(dataset).feed["pixels"].mean((1, 2, 3)), [0.2, 1], 1e-5)
    assert dataset.notes[-1].endswith(f'{white:,} is white in float images: "a.tif", "b.tif".')


@pytest.mark.parametrize("pixel", [-1.5, 3.5, 1e6, float("nan")])
def test_float_pixels_without_a_white_are_refused(tmp_path, pixel):
    files = {"a.tif": plain(0.5, mode="F"), "b.tif": plain(pixel, mode="F")}
    with pytest.raises(DataError, match=r"b\.tif has float pixels .* which value is white"):
        admit(write(tmp_path, files), MODEL)


def test_hidden_images_are_skipped_and_counted_also_on_a_server(tmp_path, read):
    names = ["cat/1.png", "dog/2.png", "cat/.3.png", "cat/@eaDir/1.png/THUMB.png", "dog/._2.png"]
    folder = write(tmp_path / "data", dict.fromkeys(names, encoded(plain(RED), "PNG")))
    with packed_dataset(folder) as upload:
        for dataset in (read(folder, MODEL), read(upload, MODEL)):
            assert whole_batch(dataset).labels.tolist() == [0, 1]
            assert f"Hidden images were skipped, 2 in all{aside(names[2:4])}." in dataset.notes


def test_further_frames_are_named(tmp_path, read):
    pages = encoded(plain(RED), "TIFF", save_all=True, append_images=[plain(BLUE)])
    dataset = read(twice(tmp_path, plain(RED), **{"c.tif": pages}), MODEL)
    assert dataset.notes[-1].endswith('only the first was read: "c.tif".')


def test_a_huge_photo_is_decoded_at_a_smaller_size(tmp_path, read, monkeypatch):
    monkeypatch.setattr(decode, "MOST_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    dataset = read(twice(tmp_path, encoded(plain(RED, (80, 40)), "JPEG")), ANY_SIZE)
    assert first(dataset).shape == (3, 10, 20)
    assert '1/4 of each side: "a.png"' in dataset.notes[-1]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (plain(51, mode="L"), [0.2] * 3),
        (plain(51 * 257, mode="I;16"), [0.2] * 3),
        (plain(RED).convert("P"), [1, 0, 0]),
        (plain((*RED, 255), mode="RGBA"), [1, 0, 0]),
        (plain((*RED, 0), mode="RGBA"), [1, 1, 1]),
        (encoded(plain(RED).convert("CMYK"), "JPEG"), [1, 0, 0]),
    ],
)
def test_any_mode_becomes_rgb(tmp_path, read, image, expected):
    pixels = first(read(twice(tmp_path, image), MODEL))
    np.testing.assert_allclose(pixels.mean((1, 2)), expected, atol=0.01)


def test_a_photo_is_turned_upright(tmp_path, read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = encoded(halves((32, 16)), "JPEG", exif=exif, quality=95)
    red = first(read(twice(tmp_path, photo), ANY_SIZE))[0]
    assert red.shape == (32, 16)
    assert red[:12].min() > 0.9 > 0.1 > red[20:].max()


def test_options_apply_in_order(tmp_path, read):
    options = {"resize": 4, "crop": 4, "scale": 1, "mean": "1,2,3", "std": 2, "bgr": True}
    pixels = first(
        read(twice(tmp_path, halves((16, 8))), MODEL, interpolation="nearest", **options)
    )
    assert pixels[:, 0, 1].tolist() == [-0.5, -1, 126]
    assert pixels[:, 0, 2].tolist() == [127, -1, -1.5]


def test_a_letterbox_keeps_the_whole_image(tmp_path, read):
    red = first(read(twice(tmp_path, plain(RED, (8, 4))), MODEL, letterbox=True))[0]
    np.testing.assert_allclose(red[:, 0], [114 / 255, 1, 1, 114 / 255], rtol=1e-6)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"size": 6}, (6, 6)),
        ({"size": 6.0, "crop_size": "4", "do_center_crop": True}, (4, 4)),
        ({"size": {"height": 5, "width": 7}}, (5, 7)),
        ({"size": {"shortest_edge": 6}, "do_center_crop": True, "crop_size": 5}, (5, 5)),
        ({"size": 7, "crop_pct": 0.875}, (7, 7)),
        ({"size": {"shortest_edge": 8, "longest_edge": 12}}, (6, 12)),
        ({"size": 6, "do_resize": False}, (10, 20)),
    ],
)
def test_a_preprocessor_config_is_followed(tmp_path, read, config, shape):
    config |= {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    folder = twice(tmp_path, plain(RED, (20, 10)), **{"preprocessor_config.json": config})
    pixels = first(read(folder, ANY_SIZE))
    assert pixels.shape[1:] == shape
    np.testing.assert_allclose(pixels.mean((1, 2)), [2, -2, -2], rtol=1e-6)
    assert first(read(folder, ANY_SIZE, resize="3x2")).shape == (3, 3, 2)


def processor(kind, **settings):
    return {"image_processor_type": f"{kind}ImageProcessor", **settings}


SQUARE, HALF = {"height": 28, "width": 28}, {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
DEPTH = processor("DPT", size=SQUARE, keep_aspect_ratio=True, ensure_multiple_of=7)
PADDED = processor(
    "Detr", size={"max_height": 28, "max_width": 28}, do_pad=True, pad_size=SQUARE, **HALF
)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (DEPTH, (28, 49)),
        (DEPTH | {"keep_aspect_ratio": False, "ensure_multiple_of": 8}, (32, 32)),
        (processor("DPT", size=SQUARE, do_pad=True, size_divisor=8), (32, 32)),
        (processor("DPT", size=SQUARE, do_pad=False, size_divisor=8), (28, 28)),
        (processor("GLPN", size_divisor=16), (16, 48)),
        (processor("Swin2SR", do_pad=True, pad_size=10), (40, 60)),
        (processor("Detr", size={"max_height": 20, "max_width": 20}, do_pad=True), (12, 20)),
        (PADDED, (28, 28)),
    ],
)
def test_sizes_are_those_of_transformers(tmp_path, read, config, shape):
    folder = twice(tmp_path, plain(RED, (50, 30)), **{"preprocessor_config.json": config})
    dataset = read(folder, ANY_SIZE)
    assert (first(dataset).shape[1:], len(dataset.notes)) == (shape, 1)
    assert first(read(folder, ANY_SIZE, resize="3x2")).shape == (3, 3, 2)


def test_padding_is_zero_after_normalising_and_is_masked(tmp_path, read):
    folder = twice(tmp_path, plain(RED, (56, 28)), **{"preprocessor_config.json": PADDED})
    mask = value("pixel_mask", [1, 4, 4], "int64")
    dataset = read(folder, signature(value("pixels", [1, 3, 28, 28]), mask))
    assert first(dataset)[:, [13, 14], 0].tolist() == [[1, 0], [-1, 0], [-1, 0]]
    assert first(dataset, "pixel_mask")[:, 0].tolist() == [1, 1, 0, 0]


def test_efficientnet_divides_by_its_deviation_twice(tmp_path, read):
    config = processor("EfficientNet", size=4, include_top=True, rescale_offset=True, **HALF)
    folder = twice(tmp_path, plain(RED), **{"preprocessor_config.json": config})
    assert first(read(folder, MODEL))[:, 0, 0].tolist() == [-2, -6, -6]


def test_nested_settings_win_and_take_the_processors_defaults(tmp_path, read):
    nested = {"image_processor": processor("CLIP", size={"shortest_edge": 4}, crop_size=4)}
    files = {"processor_config.json": nested, "preprocessor_config.json": {"do_normalize": False}}
    clip_red = pytest.approx([1.930, -1.752, -1.480], abs=1e-3)
    assert first(read(twice(tmp_path / "a", plain(RED), **files), MODEL))[:, 0, 0] == clip_red
    model, folder = in_folder(MODEL, tmp_path / "model", files), twice(tmp_path / "b", plain(RED))
    assert first(read(folder, model))[:, 0, 0] == clip_red
    assert first(read(folder, model, mean=0, std=0.5, bgr=True))[:, 0, 0].tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("config", "guess"),
    [
        (processor("Mine", size=4), "MineImageProcessor"),
        ({"size": 4, "do_normalize": True}, "no known processor"),
        (DEPTH, "input's size overrides"),
        ({"size": {"shortest_edge": 6}}, None),
        (HALF, None),
    ],
)
def test_what_cannot_be_followed_is_a_guess(tmp_path, read, config, guess):
    dataset = read(
        twice(tmp_path, plain(RED, (9, 5)), **{"preprocessor_config.json": config}), MODEL
    )
    guesses = [note for note in dataset.notes if isinstance(note, Guess)]
    assert first(dataset).shape == (3, 4, 4)
    assert [guess in note for note in guesses] == [True] * bool(guess)


class TestCoco:
    DETECTOR = signature(
        *MODEL.members[0].inputs,
        outputs=[value("logits", ["batch", 5, 4]), value("pred_boxes", ["batch", 5, 4])],
    )

    def folder(self, tmp_path, **changes):
        images = [
            {"id": n, "file_name": f"{name}.png", "width": 20, "height": 10}
            for n, name in enumerate("cba")
        ]
        box = {"image_id": 2, "bbox": [2, 2, 8, 4], "category_id": 2}
        coco = {
            "images": images,
            "annotations": [box, box | {"iscrowd": 1}, box | {"image_id": 0}],
            "categories": [{"id": 2, "name": "Cat"}, {"id": 1, "name": "dog"}],
        }
        return twice(tmp_path, plain(RED), **{"annotations/instances.json": coco | changes})

    @pytest.mark.parametrize(("classes", "number"), [("cat,dog,x", 0), ("a,b", 1), ("a,b,c", 2)])
    def test_boxes_are_shares_of_their_image(self, tmp_path, read, classes, number):
        batch = whole_batch(read(self.folder(tmp_path), self.DETECTOR, classes=classes))
        assert batch.labels.tolist() == [[[0.1, 0.2, 0.5, 0.6, number]], [[-1] * 5]]

    @pytest.mark.parametrize(
        ("old", "new", "message"), [("4]", "4,]", "not valid JSON"), ("8,", "NaN,", "not finite")]
    )
    def test_a_damaged_file_is_refused(self, tmp_path, read, old, new, message):
        file = (folder := self.folder(tmp_path)) / "annotations/instances.json"
        file.write_text(file.read_text().replace(old, new))
        with pytest.raises(DataError, match=f"instances.json.*{message}"):
            read(folder, self.DETECTOR)

    def test_a_model_with_another_unit_compares_with_fp32(self, tmp_path, read):
        dataset = read(self.folder(tmp_path), MODEL)
        assert not dataset.has_labels and "unit of this model's boxes" in dataset.notes[-1]

    @pytest.mark.parametrize(
        ("images", "message"),
        [
            ([{"id": n, "file_name": "a.png"} for n in range(3)], "each image needs its id"),
            ([{"id": n, "file_name": "a.png", "width": 1, "height": 1} for n in range(3)], "b.png"),
        ],
    )
    def test_a_fault_stops_only_a_detector(self, tmp_path, read, images, message):
        folder = write(self.folder(tmp_path, images=images), {"labels.csv": "a.png,1\nb.png,0"})
        assert whole_batch(read(folder, MODEL)).labels.tolist() == [1, 0]
        with pytest.raises(DataError, match=message):
            read(folder, self.DETECTOR)

    def test_key_points_do_not_replace_the_instances(self, tmp_path, read):
        folder = self.folder(tmp_path)
        coco = json.loads((folder / "annotations/instances.json").read_text())
        write(folder, {"annotations/people.json": coco | {"annotations": coco["annotations"][1:]}})
        assert whole_batch(read(folder, self.DETECTOR, classes="cat,dog")).labels[0, 0, 4] == 0
        with pytest.raises(DataError, match="none of the model's"):
            read(folder, self.DETECTOR, classes="tiger")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DEPTH | {"size": {"height": 28}}, "processor of preprocessor_config.json fails"),
        (PADDED | {"pad_size": {"height": 9, "width": 9}}, "Padding dimensions are negative"),
        (processor("ViT", size=10**5), "once resized, has 10,000,000,000 pixels"),
    ],
)
def test_a_faulty_rule_for_sizes_is_refused(tmp_path, read, config, message):
    with pytest.raises((DataError, LimitError), match=message):
        read(twice(tmp_path, plain(RED), **{"preprocessor_config.json": config}), ANY_SIZE)


def test_the_input_decides_layout_channels_and_type(tmp_path, read):
    folder = twice(tmp_path, plain(RED))
    last = first(read(folder, signature(value("pixels", [1, 4, 4, 3], "uint8"))))
    assert (last.dtype, last[0, 0].tolist()) == (np.uint8, list(RED))
    assert first(read(folder, signature(value("pixels", [1, 1, 2, 2])))).shape == (1, 2, 2)


def test_images_of_their_own_sizes_run_alone_with_a_mask(tmp_path, read):
    model = signature(
        *ANY_SIZE.members[0].inputs, value("pixel_mask", ["batch", "h", "w"], "int64")
    )
    folder = write(tmp_path, {"0/a.png": plain(RED, (4, 6)), "1/b.png": plain(RED, (9, 5))})
    batches = list(read(folder, model).batches([0, 1], 8))
    assert [batch.feed["pixel_mask"].shape for batch in batches] == [(1, 6, 4), (1, 5, 9)]
    assert [batch.labels.tolist() for batch in batches] == [[0], [1]]


def test_a_guessed_normalisation_is_said(tmp_path, read):
    model = signature(*MODEL.members[0].inputs, outputs=[value("logits", ["batch", 1000])])
    note, guess = read(twice(tmp_path, plain(RED)), model).notes
    assert "mean 0.485,0.456,0.406" in note
    assert "only a guess" in guess


def test_masks_are_neither_samples_nor_a_class(tmp_path, read):
    files = {f"{folder}/{n}.png": plain(RED) for folder in ("photos", "masks") for n in range(2)}
    dataset = read(write(tmp_path, files), MODEL)
    assert (len(dataset), dataset.has_labels) == (2, False)
    assert dataset.notes[-1].endswith("left out (“masks/0.png, masks/1.png”).")


def test_images_are_decoded_once(tmp_path, read):
    folder = twice(tmp_path, plain(RED))
    dataset = read(folder, MODEL)
    (folder / "a.png").unlink()
    assert first(dataset)[0].min() == 1


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"crop": 3}, "makes images of 3x3"),
        (MODEL, {"mean": "0.5,0.5"}, "mean has 2 values"),
        (MODEL, {"mean": "123,116,103"}, "add --scale 1"),
        (ANY_SIZE, {"letterbox": True}, "--resize"),
        (signature(value("x", ["batch", 8])), {}, "the data is images"),
        (signature(value("x", ["batch", 12, 4, 4])), {}, "neither 1 nor 3 channels"),
    ],
)
def test_a_misfit_is_refused_at_submission(tmp_path, model, options, message):
    with pytest.raises(DataError, match=message):
        admit(twice(tmp_path, plain(RED)), model, preprocessing=options)


def test_broken_files_are_named(tmp_path, read):
    with pytest.raises(DataError, match=r"c.jpg is not a readable image; it looks like an HTML"):
        admit(twice(tmp_path, plain(RED), **{"c.jpg": "<html>404</html>"}), MODEL)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8))
    folder = twice(tmp_path, plain(RED), **{"c.jpg": encoded(noise, "JPEG")[:1500]})
    with pytest.raises(DataError, match=r"c.jpg is damaged"):
        read(folder, MODEL)


def test_an_oversized_image_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "MOST_PIXELS", 15)
    with pytest.raises(LimitError, match=r"a.png has 16 pixels"):
        admit(twice(tmp_path, plain(RED)), MODEL)
