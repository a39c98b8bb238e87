"""How a model's task and its own configs make inputs and labels of raw text."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from narrowcast import DataError
from narrowcast.data.open import read_source
from narrowcast.graph.inspect import describe_models
from narrowcast.graph.load import load_models
from narrowcast.spec.requests import parse_spec
from narrowcast.workloads import choose_workload
from narrowcast.workloads.base import Usage
from tests import generative_models
from tests.data.helpers import admit, whole_batch, write
from tests.tasks import folders
from tests.tasks.folders import TOKENS, json_lines, tokenizer_files

CLS, SEP, PIECE, NONE = 2, 3, 4, -100


def read(folder, data, **preprocessing):
    """The metric that a server foresees, and all samples as one batch."""
    model, options = describe_models(load_models(folder, folder)), {"preprocessing": preprocessing}
    source = read_source(data, folder.parent / "work")
    dataset = choose_workload(Usage(model, parse_spec(options), source.info)).open(source)
    return admit(data, model, **options).metric, whole_batch(dataset)


class TestTagging:
    ROWS = (
        {"tokens": ["w5s", "w6", "w7"], "ner_tags": ["B-PER", "I-PER", "O"]},
        {"tokens": ["w8"], "ner_tags": ["B-LOC"]},
    )
    LABELS = ([NONE, 1, NONE, 2, 0, NONE], [NONE, 3, NONE, NONE, NONE, NONE])

    def test_a_tag_goes_to_the_first_token_of_its_word(self, tmp_path):
        data = json_lines(tmp_path / "a.jsonl", self.ROWS)
        metric, batch = read(folders.tagger(tmp_path / "m"), data)
        assert metric == "entity_f1" and batch.labels.tolist() == list(self.LABELS)
        assert batch.feed["input_ids"][0].tolist() == [CLS, 5, PIECE, 6, 7, SEP]
        assert batch.text_tokens.sum(1).tolist() == [4, 1]

    def test_numbers_in_parquet_go_by_the_names_of_the_file(self, tmp_path):
        names = ["B-LOC", "O", "I-PER", "B-PER"]
        rows = [row | {"ner_tags": list(map(names.index, row["ner_tags"]))} for row in self.ROWS]
        about = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
        table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(table, data := tmp_path / "a.parquet")
        assert read(folders.tagger(tmp_path / "m"), data)[1].labels.tolist() == list(self.LABELS)

    @pytest.mark.parametrize(
        "content",
        [
            "text,tags\nw5s w6 w7,B-PER I-PER O\nw8,3\n",
            "tokens,ner_tags\n['w5s' 'w6' 'w7'],[1 2 0]\n['w8'],[3]\n",
            "Words,label\n\"['w5s', 'w6', 'w7']\",\"[1.0, 2.0, 0.0]\"\n['w8'],['B-LOC']\n",
            "\n".join(map(json.dumps, [ROWS[0], {"tokens": None, "ner_tags": None}, ROWS[1]])),
        ],
    )
    def test_other_ways_to_save_them_give_the_same(self, tmp_path, content):
        name = "a.jsonl" if content.startswith("{") else "a.csv"
        data = write(tmp_path, {name: content}) / name
        assert read(folders.tagger(tmp_path / "m"), data)[1].labels.tolist() == list(self.LABELS)

    @pytest.mark.parametrize(
        ("tags", "message"), [(["O", "O"], "2 tags for 1 words"), (["B-ORG"], '"B-ORG" is none')]
    )
    def test_a_wrong_row_is_named(self, tmp_path, tags, message):
        data = json_lines(tmp_path / "a.jsonl", [self.ROWS[0], self.ROWS[1] | {"ner_tags": tags}])
        with pytest.raises(DataError, match=f"line 2: .*{message}"):
            read(folders.tagger(tmp_path / "m"), data)


class TestAnswering:
    def test_every_place_of_an_answer_in_the_context_is_right(self, tmp_path):
        rows = [
            {"id": "a", "context": "w5 w6s w7 W6s", "question": "w6s", "answers": answers}
            for answers in (
                {"text": ["w6s"], "answer_start": [3]},
                {"text": [], "answer_start": []},
            )
        ]
        metric, batch = read(folders.reader(tmp_path / "m"), json_lines(tmp_path / "a.jsonl", rows))
        spans = [labels[labels[:, 0] >= 0].tolist() for labels in batch.labels]
        assert metric == "answer_match" and spans == [[[5, 6], [8, 9]], [[0, 0]]]
        assert batch.text_tokens[0].nonzero()[0].tolist() == list(range(4, 10))

    def test_a_question_needs_its_context(self, tmp_path):
        data = write(tmp_path, {"a.csv": "question,paragraph\nw5,w6\nw7,w8\n"}) / "a.csv"
        with pytest.raises(DataError, match='needs a "question" and a "context"'):
            read(folders.reader(tmp_path / "m"), data)

    def test_an_answer_that_was_cut_off_is_no_label(self, tmp_path):
        table = "question,context,answer\nw5,w6 w7 w8 w9,w9\nw5,w9 w6 w7 w8,w9\n"
        data = write(tmp_path, {"a.csv": table}) / "a.csv"
        _, batch = read(folders.reader(tmp_path / "m"), data, max_length=6)
        assert batch.labels[:, 0].tolist() == [[NONE, NONE], [3, 3]]


def test_several_labels_are_read_where_the_config_says_so(tmp_path):
    def head(net, vectors):
        pooled = net.op("ReduceMean", vectors, axes=[1], keepdims=0)
        net.output(net.dense(pooled, n_out=3, out="logits"), ["batch", 3])

    config = {
        "architectures": ["BertForSequenceClassification"],
        "id2label": dict(enumerate("abc")),
    }
    folder = folders.text_folder(
        tmp_path / "m", head, problem_type="multi_label_classification", **config
    )
    rows = [{"text": "w5", "labels": labels} for labels in ([0, 2], ["b"], "1,1,0", [])]
    metric, batch = read(folder, json_lines(tmp_path / "a.jsonl", rows))
    assert metric == "tag_f1"
    assert batch.labels.tolist() == [[1, 0, 1], [0, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert read(folder, write(tmp_path, {"a.txt": "w5\nw6"}) / "a.txt")[0] == "tag_iou"


def test_a_masked_model_has_no_perplexity(tmp_path):
    def head(net, vectors):
        net.output(net.dense(vectors, n_out=1000, out="logits"), [*TOKENS, 1000])

    folder = folders.text_folder(tmp_path / "m", head, architectures=["DistilBertForMaskedLM"])
    assert read(folder, write(tmp_path, {"a.txt": "w5\nw6"}) / "a.txt")[0] == "kl"


class TestChat:
    TEMPLATE = "{% for m in messages %}<s> {{ 'w2' if m.role == 'user' else 'w3' }} {{ m.content }} {% endfor %}"  # noqa: E501
    ROWS = (
        {"messages": [{"role": "User ", "content": "w7"}, {"role": "assistant", "content": "w8"}]},
        {"messages": [{"from": "GPT", "value": "w9"}, {"from": "human", "value": "w7"}]},
    )

    def test_a_conversation_goes_through_the_template(self, tmp_path):
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        files = {"tokenizer_config.json": settings, "chat_template.jinja": self.TEMPLATE}
        folder = write(generative_models.decoder_folder(tmp_path / "m"), files)
        metric, batch = read(folder, json_lines(tmp_path / "a.jsonl", self.ROWS))
        assert metric == "perplexity"
        assert batch.feed["input_ids"].tolist() == [[0, 2, 7, 0, 3, 8], [0, 3, 9, 0, 2, 7]]

    def test_without_a_template_it_is_refused(self, tmp_path):
        folder = generative_models.decoder_folder(tmp_path / "m")
        with pytest.raises(DataError, match="line 1: a conversation needs the chat template"):
            read(folder, json_lines(tmp_path / "a.jsonl", self.ROWS))


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (tokenizer_files(model_max_length=5), [5, 6, 7]),
        (tokenizer_files(model_max_length=5, truncation_side="left"), [7, 8, 9]),
        (
            tokenizer_files(model_max_length=4)
            | {"sentence_bert_config.json": {"max_seq_length": 6}},
            [5, 6, 7, 8],
        ),
        (
            {
                "config_sentence_transformers.json": {
                    "prompts": {"q": "w20 "},
                    "default_prompt_name": "q",
                }
            },
            [20, 5, 6, 7, 8, 9],
        ),
    ],
)
def test_a_text_is_cut_and_prompted_as_for_the_models_users(tmp_path, files, ids):
    folder = folders.encoder(tmp_path / "m", files=files)
    stored = json.loads((folder / "tokenizer.json").read_text())
    cut = {"max_length": 3, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    write(folder, {"tokenizer.json": stored | {"truncation": cut}})  # as training left it
    data = write(tmp_path, {"a.txt": "w5 w6 w7 w8 w9\nw5"}) / "a.txt"
    assert read(folder, data)[1].feed["input_ids"][0].tolist() == [CLS, *ids, SEP]
