"""Jobs as the API sees them, with no worker running."""

from concurrent.futures import ThreadPoolExecutor

from narrowcast.service.storage.tables import BlobRow, JobRow
from tests.service.samples import write_data, write_model
from tests.service.site import problem


def test_a_job_is_queued_cancelled_retried_and_deleted(site):
    response = site.post_job(batch_size=8, priority=3)
    job = response.json()
    path = f"/v1/jobs/{job['id']}"
    assert (response.status_code, response.headers["Location"]) == (202, path)
    assert (job["status"], job["progress"], job["error"]) == ("queued", 0, None)
    assert "narrowcast worker" in job["message"]
    assert site.get(f"{path}/trials") == []
    for result in ("report", "model", "plan", "ops.csv"):
        assert "wait" in problem(site.http.get(f"{path}/{result}"), 409)
    assert "cancel it first" in problem(site.http.delete(path), 409)
    assert "failed or cancelled" in problem(site.http.post(f"{path}/retry"), 409)

    for _ in range(2):
        assert site.http.post(f"{path}/cancel").json()["status"] == "cancelled"
    first, last = site.get(f"{path}/log")
    assert site.get(f"{path}/log", after=first["number"]) == [last]

    again = site.http.post(f"{path}/retry").json()
    assert (again["status"], again["parent_id"]) == ("queued", job["id"])
    assert (again["spec"], again["priority"]) == (job["spec"], 3)
    assert site.http.delete(path).status_code == 204
    assert job["id"] in problem(site.http.get(path), 404)


def test_a_job_that_is_bound_to_fail_is_refused(local_site, tmp_path):
    narrow = local_site.store(write_data(tmp_path / "narrow.npz", width=7))
    cases = [
        ({"dataset_id": narrow}, 422, 'input "x"'),
        ({"metric": "accuracy"}, 422, "label"),
        ({"metric": "cosin"}, 422, "cosine"),
        ({"precisions": ["fp8"]}, 422, "cannot run fp8"),
        ({"tolerance": -1}, 422, "tolerance"),
        ({"tolerence": 0.1}, 422, "tolerence: there is no such option"),
        ({"device": "A100"}, 422, "no registered worker"),
        ({"model_id": "absent"}, 404, 'no model "absent"'),
        ({"dataset_id": "absent"}, 404, 'no dataset "absent"'),
    ]
    for options, status, cause in cases:
        for route in ("/v1/jobs", "/v1/jobs/check"):
            response = local_site.http.post(route, json=local_site.inputs | options)
            assert cause in problem(response, status)
    assert local_site.count(JobRow) == 0


def test_a_body_that_is_not_a_json_object_is_refused(local_site):
    def post(content, media_type="application/json"):
        headers = {"Content-Type": media_type}
        return local_site.http.post("/v1/jobs", content=content, headers=headers)

    assert "not valid JSON" in problem(post("{"), 422)
    assert "JSON object" in problem(post("[]"), 422)
    assert "application/json" in problem(post("{}", "application/x-www-form-urlencoded"), 422)
    assert "tolerance" in problem(post('{"model_id": "m", "tolerance": NaN}'), 422)
    assert "Unicode" in problem(post('{"model_id": "m", "output": "\\ud800"}'), 422)
    assert "limit" in problem(post(" " * (5 * 2**20)), 413)


def test_an_upload_with_an_unknown_field_is_refused(local_site):
    form = {"data": {"nmae": "sentiment"}, "files": {"file": ("model.onnx", b"")}}
    assert 'did you mean "name"' in problem(local_site.http.post("/v1/models", **form), 422)


def test_a_check_names_the_metric_and_queues_nothing_and_the_dataset_is_optional(local_site):
    admission = local_site.http.post("/v1/jobs/check", json=local_site.inputs).json()
    assert any(admission["metric"] in note for note in admission["notes"])
    assert local_site.count(JobRow) == 0
    assert local_site.job(local_site.submit(dataset_id=None))["dataset_name"] is None


def test_requests_with_one_idempotency_key_share_one_job(site):
    headers = {"Idempotency-Key": "nightly-42"}
    first = site.submit(headers={"Idempotency-Key": "other"})
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: site.submit(headers=headers), range(8)))
    assert len(ids - {first}) == 1
    assert "different request" in problem(site.post_job(headers=headers, seed=1), 422)
    assert site.count(JobRow) == 2


def test_a_full_queue_refuses_new_jobs_but_answers_a_repeated_one(open_site, database):
    site = open_site(max_queued_jobs=2, **database).serve()
    headers = {"Idempotency-Key": "first"}
    first = site.submit(headers=headers)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: site.post_job(), range(8)))
    refusals = [answer for answer in answers if answer.status_code != 202]
    assert len(refusals) == 7
    assert "NARROWCAST_MAX_QUEUED_JOBS" in problem(refusals[0], 429)
    assert "Retry-After" in refusals[0].headers
    assert site.submit(headers=headers) == first


def test_lists_are_filtered_and_paged_newest_first(site, tmp_path):
    def ids(**query):
        page = site.get("/v1/jobs", **query)
        return [job["id"] for job in page["items"]], page["next_cursor"]

    other = site.store(write_model(tmp_path / "other.onnx", seed=1))
    a, b, c = site.submit(), site.submit(model_id=other), site.submit(dataset_id=None)
    site.http.post(f"/v1/jobs/{a}/cancel")
    first_page, cursor = ids(limit=2)
    site.submit(dataset_id=None)  # does not shift the next page
    assert (first_page, ids(limit=2, cursor=cursor)) == ([c, b], ([a], None))
    assert ids(status="cancelled") == ([a], None)
    assert ids(model_id=other) == ([b], None)
    assert ids(dataset_id=site.inputs["dataset_id"], status="queued") == ([b], None)
    assert ids(model_id="\0' OR 1=1 --") == ([], None)
    assert "limit" in problem(site.http.get("/v1/jobs", params={"limit": 0}), 422)


def test_what_a_job_still_uses_cannot_be_deleted(site):
    job = site.submit()
    uploads = ["/v1/models/{model_id}", "/v1/datasets/{dataset_id}"]
    uploads = [path.format(**site.inputs) for path in uploads]
    for path in uploads:
        assert job in problem(site.http.delete(path), 409)
    site.http.post(f"/v1/jobs/{job}/cancel")
    for path in uploads:
        assert site.http.delete(path).status_code == 204
    assert (site.job(job)["model_id"], site.job(job)["model_name"]) == (None, "model.onnx")
    assert "was deleted" in problem(site.http.post(f"/v1/jobs/{job}/retry"), 409)
    assert site.count(BlobRow) == 0


def test_metrics_count_jobs_and_workers_and_survive_deletion(site):
    site.register_worker("present")
    site.register_worker("absent", gone=True)
    site.submit()
    deleted = site.submit()
    site.http.post(f"/v1/jobs/{deleted}/cancel")
    site.http.delete(f"/v1/jobs/{deleted}")
    assert set(site.http.get("/metrics").text.splitlines()) >= {
        'narrowcast_queue_depth{target="cpu"} 1.0',
        'narrowcast_job_duration_seconds_count{status="cancelled"} 1.0',
        'narrowcast_workers{device="cpu",status="idle"} 1.0',
        'narrowcast_workers{device="cpu",status="away"} 1.0',
    }


def test_the_listed_choices_agree_with_what_submission_takes(local_site):
    choices = local_site.get("/v1/choices")
    for target, precisions in choices["precisions"].items():
        local_site.submit(target=target, precisions=precisions, emulate=True)
    needs_labels = {metric["name"]: metric["needs_labels"] for metric in choices["metrics"]}
    assert (needs_labels["cosine"], needs_labels["accuracy"]) == (False, True)
