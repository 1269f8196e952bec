import pytest
from pdconv.models.media.listing import Skipped
from pdconv.models.training.datasets import Pair, hold_out
from pdconv.models.training.examples import read_square
from pdconv.models.training.selection import choose_splits

from pdconv import models

from ...support.commands import save, scene, write_pairs

pytestmark = pytest.mark.filterwarnings("ignore:left out .* in no split")


def find_splits(*roots, train_on=("train",), image_set=None):
    """The shots for training and for validation."""
    sets = choose_splits(roots, train_on, True, image_set, Skipped())
    return [
        [shot for data_set in sets for part in getattr(data_set, use) for shot in part.shots]
        for use in ("training", "validation")
    ]


def find_shots(root, **options):
    return find_splits(root, **options)[0]


def write_lists(folder, **lists):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in lists.items():
        (folder / f"{name}.txt").write_text(text)


def stems(shots):
    assert all(pair.image.stem == pair.mask.stem for shot in shots for pair in shot)
    return [[pair.image.stem for pair in shot] for shot in shots]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("DUTS-TR-Image", "DUTS-TR-Mask"),
        ("ECSSD/images", "ECSSD/ground_truth_mask"),
        ("RGB", "GT"),
        ("images", "masks"),
        ("Imgs", "GT"),
        ("im", "gt"),
    ],
)
def test_layouts_of_stills(tmp_path, images, masks):
    write_pairs(tmp_path / images, tmp_path / masks, ["b", "a"])
    save(tmp_path / "depth/a.png", scene()[1])
    assert stems(find_shots(tmp_path)) == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("JPEGImages/480p/{}", "Annotations/480p/{}"),
        ("Training Set/{}/Imgs", "Training Set/{}/GT_object_level"),
        ("JPEGImages/{}", "Mask/{}"),
        ("{}/Imgs", "{}/ground-truth"),
        ("images/{}", "masks/{}"),
    ],
)
def test_layouts_of_videos(tmp_path, images, masks):
    for video, frames in {"cat": [10, 2, 1], "dog": [5, 6]}.items():
        write_pairs(tmp_path / images.format(video), tmp_path / masks.format(video), frames)
    save(tmp_path / images.format("cat") / "3.jpg", scene()[0])  # An unlabelled frame.
    assert stems(find_shots(tmp_path)) == [["1", "2", "10"], ["5", "6"]]


@pytest.mark.parametrize(
    ("edition", "text"),
    [
        ("480p", "/JPEGImages/480p/cat/1.jpg /Annotations/480p/cat/1.png \n"),
        ("480p", "\\JPEGImages\\480p\\cat\\1.jpg\t\\Annotations\\480p\\cat\\1.png"),
        ("2017", "\ufeffcat\r\n"),
        ("2016", "\n  cat/ \r\r"),
    ],
)
def test_davis_trains_on_its_training_split_at_one_resolution(tmp_path, edition, text):
    for part in ("480p/cat", "1080p/cat", "480p/dog"):
        write_pairs(tmp_path / "JPEGImages" / part, tmp_path / "Annotations" / part, [1, 2])
    (tmp_path / "ImageSets" / edition).mkdir(parents=True)
    (tmp_path / "ImageSets" / edition / "train.txt").write_text(text, encoding="utf-8")
    (shot,) = find_shots(tmp_path)
    assert shot[0].image == tmp_path / "JPEGImages/480p/cat/1.jpg"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"big cat\nDog\n", "line 2: there is no labelled photo or video 'Dog'"),
        (b"big cat, dog\n", "line 1: there is no labelled photo or video 'big cat, dog'"),
        ("dog\n".encode("utf-16"), "is not UTF-8"),
        (b"\n", "names no photo or video"),
    ],
)
def test_a_training_list_never_drops_a_video_in_silence(tmp_path, content, message):
    for video in ("big cat", "dog"):
        write_pairs(tmp_path / "JPEGImages" / video, tmp_path / "Annotations" / video, [1, 2])
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    (tmp_path / "ImageSets/2017/train.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"train\.txt,? {message}"):
        find_shots(tmp_path)


def test_davis_at_full_resolution_follows_its_training_split(tmp_path):
    for part in ("Full-Resolution/cat", "Full-Resolution/dog"):
        write_pairs(tmp_path / "JPEGImages" / part, tmp_path / "Annotations" / part, [1, 2])
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    (tmp_path / "ImageSets/2017/train.txt").write_text("cat\n")
    assert [shot[0].image.parent.name for shot in find_shots(tmp_path)] == ["cat"]


@pytest.mark.parametrize(
    ("images", "masks", "names"),
    [
        ("images/{}", "masks/{}", ("train", "val", "test")),
        ("{}/images", "{}/masks", ("Training", "valid", "TEST")),
        ("{}/Imgs", "{}/GT", ("TrainDataset", "Validation Set", "test_data")),
        ("set/images/{}", "set/annotations/{}", ("train2017", "val2017", "test2017")),
        ("{}_images", "{}_masks", ("train", "val", "test")),
        ("images_{}", "gt_{}", ("train", "dev", "test")),
        ("DUTS-{}-Image", "DUTS-{}-Mask", ("TR", "VD", "TE")),
        ("DUTS-{0}/DUTS-{0}-Image", "DUTS-{0}/DUTS-{0}-Mask", ("TR", "VD", "TE")),
        ("DIS-{}/im", "DIS-{}/gt", ("TR", "VD", "TE1")),
    ],
)
def test_splits_of_stills_however_they_are_nested(tmp_path, images, masks, names):
    for name, files in zip(names, ("ab", "cd", "ef"), strict=True):
        write_pairs(tmp_path / images.format(name), tmp_path / masks.format(name), files)
    (tmp_path / masks.format(names[2]) / "e.png").unlink()  # What is not used need not be whole.
    assert list(map(stems, find_splits(tmp_path))) == [[["a"], ["b"]], [["c"], ["d"]]]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{split}/{video}", "masks/{split}/{video}"),
        ("images/{video}/{split}", "masks/{video}/{split}"),
        ("{split}/JPEGImages/{video}", "{split}/Annotations/{video}"),
        ("{split}/{video}/Imgs", "{split}/{video}/GT_object_level"),
        ("images/{split}_{number}", "masks/{split}_{number}"),
    ],
)
def test_splits_of_videos_however_they_are_nested(tmp_path, images, masks):
    for split, frames in {"train": "12", "val": "34", "test": "56"}.items():
        for number, video in enumerate(("cat", "dog")):
            names = {"split": split, "video": video, "number": number}
            write_pairs(tmp_path / images.format(**names), tmp_path / masks.format(**names), frames)
    assert list(map(stems, find_splits(tmp_path))) == [[["1", "2"]] * 2, [["3", "4"]] * 2]


def test_a_video_may_be_of_a_train(tmp_path):
    for video in ("train", "crash-test", "test-drive", "cat", "dog"):
        write_pairs(tmp_path / "images" / video, tmp_path / "masks" / video, "12")
    assert stems(find_shots(tmp_path)) == [["1", "2"]] * 5


def test_splits_that_are_named_one_by_one(tmp_path):
    for split in ("train", "trainval", "val", "test"):
        write_pairs(tmp_path / split / "images", tmp_path / split / "masks", [split])
    roots = [tmp_path / split for split in ("test", "train", "val")]
    for given in (roots, [tmp_path]):
        assert list(map(stems, find_splits(*given))) == [[["train"]], [["val"]]]
        both = find_splits(*given, train_on=["train", "val"])
        assert list(map(stems, both)) == [[["train"], ["val"]], []]
    with pytest.warns(models.Notice, match="its name says that it is test data"):
        assert stems(find_shots(tmp_path / "test")) == [["test"]]


def test_test_data_alone_is_refused(tmp_path):
    write_pairs(tmp_path / "images/test", tmp_path / "masks/test", "a")
    with pytest.raises(ValueError, match=r"nothing to train on, only .*test \(test\); --train-on"):
        find_shots(tmp_path)


@pytest.mark.parametrize("names", [("ECSSD", "HKU-IS"), ("DUTS-TR", "DUTS-TE", "ECSSD")])
def test_an_unnamed_set_beside_the_training_set_is_not_swept_in(tmp_path, names):
    for name in names:
        write_pairs(tmp_path / name / "images", tmp_path / name / "masks", "a")
    with pytest.raises(ValueError, match=r"several data sets.*ECSSD"):
        find_shots(tmp_path)


@pytest.mark.parametrize("folder", ["ImageSets", "ImageSets/Main", "imagesets/a/b", "splits", "."])
@pytest.mark.parametrize("line", ["{}", "{}.jpg", "images/{0}.jpg masks/{0}.png"])
def test_lists_of_stills_in_any_folder(tmp_path, folder, line):
    write_pairs(tmp_path / "images", tmp_path / "masks", ["a 1.5", "b", "c", "d"])
    save(tmp_path / "images/unlabelled.jpg", scene()[0])
    lists = {"train": line.format("a 1.5"), "val": line.format("b"), "test": "c\nabsent"}
    write_lists(tmp_path / folder, trainval="a 1.5\nb", **lists)
    assert list(map(stems, find_splits(tmp_path))) == [[["a 1.5"]], [["b"]]]


def test_lists_that_leave_doubt_are_refused(tmp_path):
    write_pairs(tmp_path / "images", tmp_path / "masks", "abc")
    write_lists(tmp_path / "ImageSets/fold1", train="a", test="a")
    write_lists(tmp_path / "ImageSets/fold2", train="b")
    write_lists(tmp_path / "ImageSets/typo", test="C")
    write_lists(tmp_path / "ImageSets/rest", test="c")
    for image_set, message in {
        None: "several ways .*: give --image-set",
        "fold1": "both list a",
        "typo": "line 1: there is no labelled photo or video 'C'",
        "fold9": "no image set 'fold9'",
    }.items():
        with pytest.raises(ValueError, match=message):
            find_shots(tmp_path, image_set=image_set)
    assert stems(find_shots(tmp_path, image_set="fold2")) == [["b"]]
    assert stems(find_shots(tmp_path, image_set="rest")) == [["a"], ["b"]]


def test_a_list_of_frames_leaves_out_the_rest_of_their_folder(tmp_path):
    for video in ("cat", "dog"):
        write_pairs(tmp_path / video / "Imgs", tmp_path / video / "GT", "123")
    write_lists(tmp_path / "ImageSets", train="cat/Imgs/1.jpg\ncat/Imgs/2.jpg", val="dog")
    assert list(map(stems, find_splits(tmp_path))) == [[["1", "2"]], [["1", "2", "3"]]]


def test_what_predict_wrote_is_no_photo(tmp_path, tiny_weights):
    write_pairs(tmp_path / "images", tmp_path / "masks", "ab")
    before = find_shots(tmp_path)
    models.predict(tmp_path / "images", tmp_path / "images", weights=tiny_weights, cutout=True)
    assert find_shots(tmp_path) == before
    save(tmp_path / "images/a.png", scene()[1])  # Another program's map.
    with pytest.raises(ValueError, match=r"share one: .*a\.jpg, .*a\.png"):
        find_shots(tmp_path)


@pytest.mark.parametrize("lost", ["images/b.jpg", "masks/b.png"])
def test_an_unpaired_still_is_named(tmp_path, lost):
    write_pairs(tmp_path / "images", tmp_path / "masks", "ab")
    (tmp_path / lost).unlink()
    with pytest.raises(ValueError, match=r"without a .*b\.(png|jpg)"):
        find_shots(tmp_path)


def test_a_turned_mask_is_refused(tmp_path):
    photo, mask = scene()
    pair = Pair(save(tmp_path / "a.jpg", photo), save(tmp_path / "a.png", mask.T))
    with pytest.raises(ValueError, match="is 40x56, but its photo is 56x40"):
        read_square(16, pair)


def test_the_held_out_part_has_whole_videos_and_stills():
    shots = [(index,) for index in range(20)] + [(index, -index) for index in range(20, 30)]
    training, validation = hold_out(shots, 0.1)
    assert sorted(training + validation) == shots
    assert [len(shot) for shot in validation] == [1, 1, 2]


def test_what_lies_in_no_split_is_left_out_aloud(tmp_path):
    for name in ("train", "val", "benchmark"):
        write_pairs(tmp_path / "images" / name, tmp_path / "masks" / name, [name])
    with pytest.warns(models.Notice, match="left out 1 still in no split .*--train-on"):
        assert stems(find_shots(tmp_path)) == [["train"]]
    assert len(find_shots(tmp_path, train_on=["train", "unlisted"])) == 2


def test_lists_with_unknown_names_are_not_passed_over_in_silence(tmp_path):
    write_pairs(tmp_path / "images", tmp_path / "masks", "ab")
    write_lists(tmp_path / "ImageSets", fold1="a")
    with pytest.warns(models.Notice, match="ImageSets is not followed"):
        assert len(find_shots(tmp_path)) == 2
