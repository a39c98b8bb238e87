import numpy as np
import pyarrow
import pytest

from narrowcast.data.open import read_source
from narrowcast.errors import DataError
from tests.data.helpers import admit, as_lists, signature, value, whole_batch, write

MODEL = signature(value("x", ["batch", 2]))
CLEAN = "age,income,label\n31,5200.5,1\n45,-0.25,0\n27,98000,1\n52,3.125,0\n"
FEATURES = [[31, 5200.5], [45, -0.25], [27, 98000], [52, 3.125]]
EXPECTED = {"x": FEATURES}, [1, 0, 1, 0]
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")


def as_r_writes(separator):
    """`write.table` names each row, and gives that column no name."""
    rows = [f'"{at}",{row}\n' for at, row in enumerate(BODY.split(), 7)]
    return "".join(['"age","income","label"\n', *rows]).replace(",", separator)


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "  "),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.replace("age", "âge").encode("cp1252"),
    "utf-32": CLEAN.replace("age", "age😀").encode("utf-32"),
    "ctrl-z at the end": CLEAN + "\x1a",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n45", "\n\n  \n,,\n45") + "\n\n",
    "title": "Customers, by age\n" + CLEAN,
    "title as Excel pads it": "Customers,,\n,,\n" + CLEAN,
    "export details": "Exported by,Ann\nRows,4\n\n" + CLEAN,
    "group names": "person,,outcome\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "header case and spaces": " AGE , Income ,LABEL \n" + BODY,
    "no header": BODY,
    "title and no header": "Customers\n" + BODY,
    "quoted": "\n".join(",".join(f'"{c}"' for c in row.split(",")) for row in CLEAN.split()),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "decimal comma": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("5200", "5.200"),
    "thousands commas": CLEAN.replace("5200.5", '"5,200.5"').replace("98000", '"98,000"'),
    "typographic minus": CLEAN.replace("-", "−"),
    "labels as floats": CLEAN.replace(",1\n", ",1.0\n"),
    "labels as truths": CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n"),
    "pandas index": ","
    + "".join(f"{f'{n - 1},' * (n > 0)}{r}\n" for n, r in enumerate(CLEAN.split())),
    "totals": CLEAN + "Total,103203.375,2\n",
    "unnamed totals": CLEAN + "155,103203.375,2\n",
    "totals on top": f"{HEADER}\n155,103203.38,\n{BODY}",
    "totals and averages": CLEAN + "Total,103203.375,2\nAverage,25800.8,0.5\n",
    "subtotals": CLEAN.replace("27,", "Subtotal,5200.25,1\n27,"),
    "numbered header": "0,1,label\n" + BODY,
    "years as the header": "2023,2024,label\n" + BODY,
    "as NumPy saves it": "# label age income\n1 31 5200.5\n0 45 -0.25\n1 27 98000\n0 52 3.125\n",
    "an index that was saved twice": ",Unnamed: 0,"
    + "".join(f"{f'{n},{n},' * (n > 0)}{r}\n" for n, r in enumerate(CLEAN.split())),
    **{f"R with {each!r}": as_r_writes(each) for each in " ,;\t|:~"},
    "R with decimal commas": as_r_writes(" ").replace(".", ","),
    "R without quotes": as_r_writes(" ").replace('"', ""),
    "code fence": f"```csv\n{CLEAN}```\n",
    "joined exports": CLEAN.replace("27,", f"{HEADER}\n27,"),
    "a column of text": CLEAN.replace("\n", ",note\n", 1)
    .replace("1\n", "1,a\n")
    .replace("0\n", "0,b\n"),
}

REFUSED = {
    "text in a cell": (CLEAN.replace("-0.25", "n/a"), r'line 3: column "income" holds "n/a"'),
    "nan": (CLEAN.replace("-0.25", "NaN"), "line 3.*not a finite number"),
    "empty cell": (CLEAN.replace("-0.25", ""), 'line 3: column "income" is empty'),
    "bad label": (CLEAN.replace("5200.5,1", "5200.5,?"), r'line 2: column "label" holds "\?"'),
    "units": (f"{HEADER}\nyears,EUR,class\n{BODY}", 'line 2: column ".*" holds'),
    "cells with units": ("a,width,label\n1,2 cm,0\n3,4 cm,1\n", 'text in "width".*units'),
    "two stray quotes": (
        'note,a,b\nx,1,2\n"about,3,4\ny,5,6\npipe 3",7,8\nz,9,0\n',
        "line 3: a quote opens and swallows 2 more lines",
    ),
    "a quote that never closes": ('a,b,note\n1,2,x\n3,4,"y\n5,6,z\n7,8,w\n', "line 3: a quote"),
    "short row": (CLEAN.replace("45,", ""), "line 3 .* has 2 fields where most rows have 3"),
    "long row": (CLEAN.replace("98000", "98,000"), "line 4 .* has 4 fields"),
    "ambiguous comma": ("a;b\n1;1,234\n2;5,678\n", "decimals or thousands"),
    "header only": (HEADER, "no rows"),
    "blank": ("\n \n", "only blank lines"),
    "one row": (CLEAN[: CLEAN.index("45")], "too few samples"),
    "too many columns": ("a,b,c\n1,2,3\n4,5,6\n", "3 columns .* --label-column"),
    "label at either end": ("1,2.5,0\n0,3.5,1\n1,4.5,1\n0,1.5,0\n", "--label-column"),
    "repeated name": ("a,A\n1,2\n3,4\n", "two columns named"),
    "other encoding": (("очень хороший фильм,1,2\n" * 9).encode("cp1251"), "save it as UTF-8"),
    "a long separator": (as_r_writes("::"), '"::" between fields'),
}


def table(tmp_path, content):
    """An upload has no name to go by."""
    return write(tmp_path, {"upload": content}) / "upload"


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_an_ordinary_variant_reads_as_the_clean_file(tmp_path, read, content):
    assert as_lists(whole_batch(read(table(tmp_path, content), MODEL))) == EXPECTED


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_faulty_table_is_refused_at_submission(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        admit(table(tmp_path, content), MODEL)


@pytest.mark.parametrize(
    ("variant", "note"),
    [
        ("totals", "Rows of totals were left out of upload: line 6."),
        ("totals on top", "Rows of totals were left out of upload: line 2."),
        ("totals and averages", "Rows of totals were left out of upload: line 6, line 7."),
        ("joined exports", "Repeats of the header were left out of upload: line 4."),
        ("title", "The lines of upload above line 2 were left out."),
    ],
)
def test_a_line_that_is_no_sample_is_named(tmp_path, read, variant, note):
    assert note in read(path := table(tmp_path, SAME[variant]), MODEL).notes
    assert admit(path, MODEL).warnings == [note] * (variant != "joined exports")


def test_classes_under_an_unusual_name_are_not_dropped_quietly(tmp_path):
    named = {"columns": "age,income"}
    (warning,) = admit(
        table(tmp_path, CLEAN.replace("label", "won")), MODEL, preprocessing=named
    ).warnings
    assert warning == 'No labels were read: name one of "won" with --label-column.'


def test_a_long_table_stays_out_of_memory_and_its_end_is_read_as_its_start(tmp_path, read):
    rows = "".join(f"{at},{at % 7},cat\n" for at in range(1200))
    path = table(tmp_path, f"a,b,label\n{rows}5,6,né\n".encode("cp1252"))
    before = pyarrow.total_allocated_bytes()
    source = read_source(path, tmp_path / "work")
    assert source.info.samples == 1201 and pyarrow.total_allocated_bytes() <= before
    feed, labels = as_lists(whole_batch(read(path, MODEL)))
    assert (feed["x"][-2:], labels[-2:]) == ([[1199, 2], [5, 6]], [0, 1])


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1,2\n3,4\n4,6\n",
        "a,b\n1,-1\n1,1\n-1,1\n1,1\n",
        "kind,a,b\nmean,1,2\nmax,3,4\nmean,5,7\n",
        "0,1,y\n2,3,n\n4,5,y\n",
    ],
)
def test_a_row_that_only_resembles_totals_or_a_header_is_kept(tmp_path, read, content):
    assert len(read(table(tmp_path, content), MODEL)) == content.count("\n") - ("a,b" in content)


def test_named_columns_set_the_order_and_a_fault_elsewhere_does_not_matter(tmp_path, read):
    path = table(tmp_path, "won,b,junk,a\n1,2,,3\n0,5,7,6\n")
    dataset = read(path, MODEL, columns="A,b", label_column="1")
    assert as_lists(whole_batch(dataset)) == ({"x": [[3, 2], [6, 5]]}, [1, 0])
    assert 'Columns that were left out: "junk".' in dataset.notes
    assert dataset.name(1) == "line 3"


def test_an_unknown_column_gets_a_suggestion(tmp_path):
    with pytest.raises(DataError, match='did you mean "income"'):
        admit(table(tmp_path, CLEAN), MODEL, preprocessing={"columns": "age,incme"})


def test_columns_go_to_the_inputs_of_their_names(tmp_path, read):
    model = signature(
        value("city", [None, 1], "string"), value("rooms", [None], "int64"), value("at", [None, 2])
    )
    path = table(tmp_path, "at_1,Rooms,city,at_0\n0.5,3,Oslo,1.5\n2.5,4,Rome,3.5\n")
    feed, labels = as_lists(whole_batch(read(path, model)))
    assert feed == {"city": [["Oslo"], ["Rome"]], "rooms": [3, 4], "at": [[1.5, 0.5], [3.5, 2.5]]}
    assert labels is None


def test_fractions_do_not_feed_an_integer_input(tmp_path):
    with pytest.raises(DataError, match='"income" holds fractions'):
        admit(table(tmp_path, CLEAN), signature(value("x", ["batch", 2], "int64")))


def test_a_flat_row_fills_an_image(tmp_path, read):
    path = table(tmp_path, "label,a,b,c,d\n7,1,2,3,4\n2,5,6,7,8\n")
    batch = whole_batch(read(path, signature(value("x", ["batch", 1, 2, 2]))))
    np.testing.assert_array_equal(batch.feed["x"], np.arange(1, 9).reshape(2, 1, 2, 2))
    assert batch.feed["x"].dtype == np.float32


def test_y_is_a_coordinate_where_the_model_needs_it(tmp_path, read):
    dataset = read(table(tmp_path, "x,y\n1,2\n3,4\n"), signature(value("point", ["batch", 2])))
    assert as_lists(whole_batch(dataset)) == ({"point": [[1, 2], [3, 4]]}, None)


class TestClassNames:
    CONTENT = "a,b,class\n1,2,dog\n3,4,cat\n5,6,dog\n"

    def test_they_are_numbered_in_sorted_order(self, tmp_path, read):
        dataset = read(table(tmp_path, self.CONTENT), MODEL)
        assert whole_batch(dataset).labels.tolist() == [1, 0, 1]
        assert any("sorted order" in note for note in dataset.notes)

    def test_one_in_another_case_is_the_same_class(self, tmp_path, read):
        dataset = read(table(tmp_path, self.CONTENT + "7,8,Dog\n"), MODEL)
        assert whole_batch(dataset).labels.tolist() == [1, 0, 1, 1]
        assert any('one class: "Dog", "dog"' in note for note in dataset.notes)

    def test_one_with_a_split_accent_keeps_their_order(self, tmp_path, read):
        path = table(tmp_path, "a,b,class\n1,2,Zoé\n3,4,cat\n5,6,Zoe\u0301\n")
        assert whole_batch(read(path, MODEL)).labels.tolist() == [0, 1, 0]

    def test_case_tells_classes_apart_if_the_model_has_room(self, tmp_path, read):
        path = table(tmp_path, "a,b,class\n1,2,a\n3,4,A\n5,6,a\n")
        assert whole_batch(read(path, MODEL)).labels.tolist() == [1, 0, 1]

    def test_a_given_order_wins(self, tmp_path, read):
        dataset = read(table(tmp_path, self.CONTENT), MODEL, classes="Dog,Cat")
        assert whole_batch(dataset).labels.tolist() == [0, 1, 0]

    def test_too_few_for_the_model_stop_only_a_metric_that_needs_labels(self, tmp_path, read):
        model = signature(value("x", ["batch", 2]), outputs=[value("logits", ["batch", 5])])
        path = table(tmp_path, self.CONTENT)
        assert not read(path, model).has_labels
        with pytest.raises(DataError, match=r"name 2 classes .* the model has 5"):
            admit(path, model, metric="accuracy")

    def test_a_misspelled_one_is_named(self, tmp_path):
        options = {"metric": "f1", "preprocessing": {"classes": "dogs,cat"}}
        with pytest.raises(DataError, match=r'"dog" is none of the classes .* mean "dogs"'):
            admit(table(tmp_path, self.CONTENT), MODEL, **options)


def test_several_tables_are_not_guessed_between(tmp_path):
    folder = write(tmp_path, {"train.csv": CLEAN, "test.csv": CLEAN, "README.txt": "About"})
    with pytest.raises(DataError, match=r'several tables \("test.csv", "train.csv"\)'):
        admit(folder, MODEL)
