"""Images as people have them, the limits on them, and the URLs that may name them."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from samebit import ImageTile, RequestError
from samebit.frontend.api.errors import PromptTooLongError
from tests.checkpoints import processor_of
from tests.engines import generate, greedy, one, start
from tests.images import as_file, data_url, picture, png_of_zeros, prompt_with

PHOTO = picture(70, 45)
FILE = as_file(PHOTO)


def tiles(llm, *images, **more):
    return one(llm, prompt_with("idefics3", *images) | more, greedy(1)).prompt_tiles


def _translucent(mode):
    image = PHOTO.convert("RGBA")
    image.putalpha(picture(70, 45, 1).convert("L"))
    return image.convert(mode)


def _turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


FILES = {
    "png": FILE,
    "jpeg": as_file(PHOTO, "JPEG", progressive=True),
    "webp with alpha": as_file(_translucent("RGBA"), "WEBP"),
    "animated gif": as_file(PHOTO, "GIF", save_all=True, append_images=[picture(70, 45, 2)]),
    "gif with a clear colour": as_file(PHOTO.quantize(4), "GIF", transparency=1),
    "turned jpeg": as_file(PHOTO, "JPEG", exif=_turned(6)),
    "mirrored png": as_file(PHOTO, exif=_turned(2)),
    "alpha": as_file(_translucent("RGBA")),
    "grey with alpha": as_file(_translucent("LA")),
    "palette": as_file(PHOTO.quantize(16)),
    "grey": as_file(PHOTO.convert("L"), "JPEG"),
    "16-bit grey": as_file(Image.fromarray(np.array(PHOTO.convert("L"), np.uint16) * 2)),
    "one bit": as_file(PHOTO.convert("1")),
    "cmyk": as_file(PHOTO.convert("CMYK"), "JPEG"),
    "one pixel": as_file(picture(1, 1)),
    "thin strip": as_file(picture(3000, 1)),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_the_pixels_of_the_models_processor(seeing, kind):
    upright = ImageOps.exif_transpose(Image.open(BytesIO(FILES[kind])))
    process = processor_of("idefics3").image_processor
    theirs = process([upright], do_rescale=False, do_normalize=False)["pixel_values"][0]
    ours = [
        np.frombuffer(t.pixels, np.uint8).reshape(48, 48, 3) for t in tiles(seeing, FILES[kind])
    ]
    np.testing.assert_array_equal(np.transpose(ours, (0, 3, 1, 2)), theirs)


def test_every_form_of_an_image_and_of_its_prompt_gives_one_result(seeing):
    prompt = prompt_with("idefics3", "a", PHOTO, "b")
    expected = one(seeing, prompt, greedy(3, logprobs=0))
    marked = seeing.tokenizer.encode(prompt["prompt"])
    for form, image in [
        ({"prompt": prompt["prompt"]}, FILE),
        ({"prompt": prompt["prompt"]}, data_url(FILE)),
        ({"prompt_token_ids": marked}, np.array(PHOTO)),
        ({"prompt_token_ids": expected.prompt_token_ids}, [PHOTO]),
        ({"prompt": expected.prompt}, expected.prompt_tiles),
    ]:
        output = one(seeing, form | {"multi_modal_data": {"image": image}}, greedy(3, logprobs=0))
        assert output.outputs == expected.outputs
        assert output.prompt_token_ids == expected.prompt_token_ids


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_an_array_may_be_grey_or_have_alpha(seeing, mode):
    image = _translucent(mode)
    assert tiles(seeing, np.array(image)) == tiles(seeing, image)


def test_an_image_whose_file_was_closed_too_soon_says_so(seeing, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    with Image.open(path) as image:
        pass
    with pytest.raises(RequestError, match="its file was closed"):
        tiles(seeing, image)


def test_threads_may_share_an_image_that_is_not_loaded_yet(seeing):
    class SlowFile(BytesIO):
        def read(self, size=-1):
            time.sleep(0.01)
            return super().read(size)

    shared = Image.open(SlowFile(FILE))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(partial(tiles, seeing), [shared] * 4)) == [tiles(seeing, PHOTO)] * 4


def test_an_embedding_follows_the_image(seeing):
    prompts = [prompt_with("idefics3", image, "a") for image in (PHOTO, FILE, picture(70, 45, 1))]
    first, same, other = (o.outputs.embedding for o in seeing.embed(prompts, use_tqdm=False))
    assert first == same != other


@pytest.mark.parametrize("side", [9_000, 50_000])
def test_a_huge_png_is_refused_by_its_header(seeing, side, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(RequestError, match=r"\['image'\]\[0\] .*max_image_pixels"):
        tiles(seeing, png_of_zeros(side))


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (FILES["jpeg"][:-500], "is cut off or damaged: image file is truncated"),
        (FILE[:20], "is (cut off|not a PNG)"),
        (FILES["webp with alpha"][:-99], "is cut off or damaged"),
        (as_file(PHOTO, "TIFF"), "is not a PNG, JPEG, WebP or GIF file"),
        (b"", "is not a PNG"),
        (Image.new("RGB", (0, 4)), "has 0 by 4 pixels"),
        (np.zeros((4, 4, 3)), "is a float64 array"),
        (np.zeros((3, 8, 8), np.uint8), r"is a uint8 array of \[3, 8, 8\]"),
        (BytesIO(FILE), "must be a PIL image.* not BytesIO"),
        ("photo.png", "must be a URL"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,a", "is not valid base64"),
    ],
)
def test_a_bad_image_is_refused_by_its_place(seeing, image, cause):
    second = {"prompt": "<image><image>", "multi_modal_data": {"image": [PHOTO, image]}}
    prompts = [prompt_with("idefics3", PHOTO), second]
    with pytest.raises(RequestError, match=rf"index 1: multi_modal_data\['image'\]\[1\] {cause}"):
        generate(seeing, prompts, greedy(1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": "no marker"}, "needs <image> once for each image, but has it 0 times for 1"),
        ({"multi_modal_data": {"audio": [b"a"]}}, "'audio'.* no audio or video"),
        ({"multi_modal_data": {"video": np.zeros(3)}}, "'video'.* no audio or video"),
        ({"multi_modal_data": {"image": ImageTile(12, 12, bytes(432))}}, "tower cannot read"),
        ({"multi_modal_data": {"image": [PHOTO, ImageTile(1, 1, b"abc")]}}, "not both"),
        ({"mm_processor_kwargs": {"image_mean": 0}}, "takes do_resize, size.* not 'image_mean'"),
        ({"mm_processor_kwargs": {"size": 5}}, "mm_processor_kwargs: Expected `object`"),
        ({"mm_processor_kwargs": {"max_image_size": {"longest_edge": 9}}}, "cannot be resized"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(seeing, change, cause):
    with pytest.raises(RequestError, match=cause):
        tiles(seeing, PHOTO, **change)


def test_truncation_cuts_text_and_refuses_to_cut_an_image(seeing):
    prompt = prompt_with("idefics3", "x" * 50, PHOTO)
    length = len(one(seeing, prompt, greedy(1)).prompt_token_ids)
    cut = one(seeing, prompt, greedy(1), tokenization_kwargs={"truncate_prompt_tokens": length - 9})
    assert len(cut.prompt_token_ids) == length - 9
    with pytest.raises(RequestError, match="truncate only text"):
        one(seeing, prompt, greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 9})


def test_images_past_the_context_are_refused_before_the_rest_are_decoded(seeing):
    with pytest.raises(PromptTooLongError, match=r"up to multi_modal_data\['image'\]\[12\]"):
        tiles(seeing, *[PHOTO] * 20, b"not an image")


def test_the_engines_arguments_limit_and_resize_images(tiny):
    args = dict(limit_mm_per_prompt={"image": 1}, max_image_bytes=len(FILE) - 1)
    args["mm_processor_kwargs"] = {"do_image_splitting": False}
    with start(tiny("idefics3"), **args) as llm:
        assert len(tiles(llm, PHOTO)) == 1
        assert len(tiles(llm, PHOTO, mm_processor_kwargs={"do_image_splitting": True})) == 5
        with pytest.raises(RequestError, match="has 2 images, but limit_mm_per_prompt allows 1"):
            tiles(llm, b"not", b"read")
        with pytest.raises(RequestError, match="more bytes than max_image_bytes"):
            tiles(llm, FILE)
        url = {"image": data_url(bytes(10**7))}
        tracemalloc.start()
        with pytest.raises(RequestError, match="more bytes than max_image_bytes"):
            tiles(llm, PHOTO, multi_modal_data=url)
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert peak < 10**6


@pytest.mark.parametrize(
    ("family", "args", "cause"),
    [
        ("llama", {}, "no tower that is supported; these types have one: .*idefics3"),
        ("idefics3", {"language_model_only": True}, "language_model_only"),
        ("idefics3", {"limit_mm_per_prompt": {"image": 0}}, "limit_mm_per_prompt"),
    ],
)
def test_a_model_that_takes_no_images_says_why(tiny, family, args, cause):
    with (
        start(tiny(family), **args) as llm,
        pytest.raises(RequestError, match=rf"\[0\] is an image, but .* takes no images: .*{cause}"),
    ):
        tiles(llm, PHOTO)


@pytest.fixture
def site(monkeypatch):
    """Makes sites on loopback. Each has some pages and /to/URL, and lists what was asked."""
    monkeypatch.setenv("no_proxy", "*")
    servers, pages = [], {"/image": FILE, "/%C3%A9%20b%20c": FILE, "/huge": bytes(10**5)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            body = pages.get(self.path, b"")
            self.send_response(302 if self.path.startswith("/to/") else 200 if body else 404)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(body)

    def make():
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield make
    for server in servers:
        server.shutdown()
        server.server_close()


def at(llm, url):
    return tiles(llm, PHOTO, multi_modal_data={"image": url})


def test_urls_and_files_are_read_only_where_flags_allow(tiny, seeing, site, tmp_path):
    allowed, other = site(), site()
    (inside := tmp_path / "media").mkdir()
    for folder in (inside, tmp_path):
        (folder / "a b.png").write_bytes(FILE)
    (inside / "link.png").symlink_to(tmp_path / "a b.png")
    image, file = f"http://{allowed.host}/image", (inside / "a b.png").as_uri()
    for url, flag in ((image, "allowed_media_domains"), (file, "allowed_local_media_path")):
        with pytest.raises(RequestError, match=flag):
            at(seeing, url)
    assert not allowed.asked

    args = dict(allowed_media_domains=[allowed.host], allowed_local_media_path=inside)
    with start(tiny("idefics3"), **args, max_image_bytes=50_000) as llm:
        unquoted = f"http://{allowed.host}/é b%20c"
        for url in (image, unquoted, f"http://{allowed.host}/to/{image}", file):
            assert at(llm, url) == tiles(seeing, PHOTO)
        for url, cause in [
            (f"http://{other.host}/image", "is at .* not in allowed_media_domains"),
            (f"http://{allowed.host}@{other.host}/image", "not in allowed_media_domains"),
            (f"http://{allowed.host}/to/http://{other.host}/image", "is redirected to"),
            (f"http://{allowed.host}/to/ftp://{allowed.host}/image", "is redirected to"),
            (f"http://{allowed.host}/to/{file}", "could not be fetched"),
            (f"http://{allowed.host}/absent", "could not be fetched: HTTP Error 404"),
            (f"http://{allowed.host}/huge", "max_image_bytes"),
            (f"{inside.as_uri()}/../a%20b.png", "outside allowed_local_media_path"),
            (f"{inside.as_uri()}/link.png", "outside allowed_local_media_path"),
            (f"{inside.as_uri()}/absent.png", "does not exist"),
        ]:
            with pytest.raises(RequestError, match=cause):
                at(llm, url)
        assert not other.asked
        assert not {*args} & {*llm.setup.engine}  # a record must not lend them to its verifier
