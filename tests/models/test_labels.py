import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk.errors import ModelError
from lcsdk.models.labels import read_labels

NAMES = ("cat", "sea lion", "café")
FILES = {
    "plain.txt": "cat\nsea lion\ncafé\n",
    "gaps.txt": "\ncat  \n\n sea lion\ncafé\n\n\n",
    "comment.txt": "# my classes\ncat\nsea lion\ncafé",
    "header.txt": "Label\ncat\nsea lion\ncafé",
    "teachable.txt": "0 cat\n1 sea lion\n2 café\n",
    "numbered.txt": "2. sea lion\n1. cat\n3. café\n",
    "colons.txt": "0: cat\n1: sea lion\n2: café\n",
    "after.txt": "café 2\ncat 0\nsea lion 1\n",
    "commas.txt": "café,3\ncat,1\nsea lion,2\n",
    "printed.txt": f"{list(NAMES)}\n",
    "dictionary.txt": "{0: 'cat',\n 1: 'sea lion',\n 2: 'café'}\n",
    "deepstream.txt": "cat;sea lion;café\n",
    "column.csv": "cat\nsea lion\ncafé\n",
    "row.csv": "cat, sea lion, café\n",
    "indexed.CSV": "ClassId,SignName\n2,café\n0,cat\n1,sea lion\n",
    "excel.csv": 'sep=;\nMy classes;\n;\nname;id\n"cat";1\n"sea lion";2\ncafé;3\n;\n',
    "pandas.csv": ",label\n0,cat\n1,sea lion\n2,café\n",
    "wide.tsv": "index\tmid\tdisplay_name\n0\t/m/1\tcat\n1\t/m/2\tsea lion\n2\t/m/3\tcafé\n",
    "bins.csv": "bin,class_id,name\n2,0,cat\n0,1,sea lion\n1,2,café\n",
    "bins.txt": "bin,class_id,name\n2,0,cat\n0,1,sea lion\n1,2,café\n",
    "sorted.csv": ",id,name\n0,2,café\n1,0,cat\n2,1,sea lion\n",
    "sorted_index.csv": "Unnamed: 0,name\n2,café\n0,cat\n1,sea lion\n",
    "two_ids.csv": "id,name,Label Index\n1,café,2\n2,cat,0\n3,sea lion,1\n",
    "numeric_label.csv": "label,name\n2,café\n0,cat\n1,sea lion\n",
    "catalog.csv": "id,name\n4011,cat\n4020,sea lion\n4100,café\n",
    "wordnet.csv": "id,name\nn09,cat\nn02,sea lion\nn05,café\n",
    "dashes.txt": "2 - café\n0 - cat\n1 - sea lion\n",
    "dashes.csv": "1 \N{EN DASH} cat\n2 \N{EN DASH} sea lion\n3 \N{EN DASH} café\n",
    "tight_dashes.txt": "0-cat\n1-sea lion\n2-café\n",
    "dashes_after.txt": "café - 2\ncat - 0\nsea lion - 1\n",
    "brackets.txt": "[0] cat\n[1] sea lion\n[2] café\n",
    "arrows.txt": "0 -> cat\n1 -> sea lion\n2 -> café\n",
    "quoted.txt": '"cat",\n"sea lion",\n"café"\n',
    "quoted_numbered.txt": "0: 'cat',\n1: 'sea lion',\n2: 'café',\n",
    "trailing_commas.txt": "cat,\nsea lion,\ncafé\n",
    "bullets.txt": "- cat\n- sea lion\n- café\n",
    "spaces.json": '["cat ", "sea\xa0lion", "café"]',
    "list.json": json.dumps(NAMES),
    "by_index.json": '{"2": "café", "0": "cat", "1": "sea lion"}',
    "by_name.json": '{"café": 2, "cat": 0, "sea lion": 1}',
    "keras.json": '{"0": ["n1", "cat"], "1": ["n2", "sea lion"], "2": ["n3", "café"]}',
    "config.json": '{"size": 3, "id2label": {"0": "cat", "1": "sea lion", "2": "café"}}',
    "records.json": json.dumps([{"id": n, "name": NAMES[n]} for n in (1, 0, 2)]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_label_file_variants_give_same_names(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_labels(tmp_path / name, 3) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("0", "180"),
        ("1", "0"),
        ("1 euro", "2 euros"),
        ("1-way", "2-way"),
        ("0 degrees", "90 degrees"),
        ("0 - 2", "3 - 9"),
        ("0-2", "3-9"),
        (",", ";"),
        ("-", "'"),
        ("box", "label"),
        ("class 1", "class 0"),
        ("id card", "key"),
        ("tench, Tinca", "#1 fan"),
    ],
)
def test_names_resembling_indices_or_headers_are_preserved(tmp_path, names):
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "labels.txt", 2) == names


def test_header_word_is_class_name_below_header(tmp_path):
    for name in "labels.txt", "labels.csv":
        (tmp_path / name).write_text("name\nlabel\nbox\n")
        assert read_labels(tmp_path / name, 2) == ("label", "box")


def test_numeric_class_names_map_to_their_indices(tmp_path):
    names = tuple(sorted(map(str, range(12))))
    (tmp_path / "map.json").write_text(json.dumps({name: n for n, name in enumerate(names)}))
    assert read_labels(tmp_path / "map.json", 12) == names


def test_semicolon_in_one_name_is_not_delimiter(tmp_path):
    (tmp_path / "labels.csv").write_text("name\na;b\nc\nd\n")
    assert read_labels(tmp_path / "labels.csv", 3) == ("a;b", "c", "d")


@given(st.lists(st.text('ab,;"é<', min_size=1).map(lambda t: f"x{t}y"), min_size=2, max_size=9))
def test_csv_writer_output_round_trips(tmp_path, names):
    with (tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "name"), *enumerate(names)])
    assert list(read_labels(tmp_path / "labels.csv", len(names))) == names


@given(st.permutations(range(4)), st.permutations(range(4)), st.permutations(range(4)))
def test_class_id_column_orders_any_table(tmp_path, class_ids, bins, column_order):
    rows = [(n, bins[n], class_ids[n], f"name{class_ids[n]}") for n in range(4)]
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        for row in ("", "bin", "class_id", "name"), *rows:
            csv.writer(file).writerow(row[column] for column in column_order)
    assert read_labels(tmp_path / "labels.csv", 4) == ("name0", "name1", "name2", "name3")


@given(st.sampled_from(["txt", "csv", "json"]), st.text("01a,;:\"'[]{}\n #.-", max_size=30))
def test_arbitrary_text_parses_or_raises_model_error(tmp_path, suffix, text):
    path = tmp_path / f"labels.{suffix}"
    path.write_text(text)
    try:
        assert len(read_labels(path, 2)) == 2
    except ModelError as error:
        assert path.name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"a\nb\n", "2 names, but the model has 3 outputs.*background"),
        ("titled.txt", b"name\na\nb\n", "looks like a header, which leaves 2 names"),
        ("titled.csv", b"Label\na\nb\n", "looks like a header"),
        ("columns.txt", b"id,name\n0,a\n1,b\n", "looks like a header"),
        ("list.yaml", b"- a\n- b\n- c\n", "YAML"),
        ("open.txt", b"['a', 'b', 'c'", "Python list"),
        ("empty.csv", b"", "0 names"),
        ("wide.txt", "a\nb\nc".encode("utf-16"), "UTF-8"),
        ("latin.txt", "a\nb\né".encode("latin-1"), "UTF-8"),
        ("unnamed.csv", b"id,name\n0,\n1,\n2,", "no name for class 0"),
        ("gap.json", b'{"a": 0, "b": 1, "c": 3}', "indices"),
        ("gap.csv", b"id,name\n3,c\n0,a\n1,b", r"indices \(3, 0, 1\)"),
        ("gap_and_index.csv", b",class_id,name\n0,3,c\n1,0,a\n2,1,b", "indices"),
        ("missing_id.csv", b"id,name\n2,c\n,a\n1,b", "indices"),
        ("filtered.csv", b",name\n5,c\n0,a\n1,b", "indices"),
        ("gap.txt", b"0 a\n1 b\n3 c", "indices"),
        ("repeat.txt", b"1: a\n1: b\n2: c", "indices"),
        ("bin.csv", b"bin,name\n2,a\n0,b\n1,c", "whether 'bin' holds"),
        ("ids.csv", b"index,id,name\n0,2,c\n1,0,a\n2,1,b", "'index' or 'id'"),
        ("untitled.txt", b"2,0,a\n0,1,b\n1,2,c", "'column 1' or 'column 2'"),
        ("keys.json", b'{"0": "a", "1": "b", "3": "c"}', r"indices \(0, 1, 3\)"),
        ("two.csv", b"a,x\nb,y\nc,z", "which column"),
    ],
)
def test_ambiguous_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_labels(tmp_path / name, 3)
