import pytest


@pytest.fixture(scope="session")
def image_paths(noise_images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(noise_images):
        image.save(directory / f"{index}.png")
    return [str(directory / f"{index}.png") for index in range(len(noise_images))]


@pytest.fixture
def echo_pipeline(vqa, noise_images, monkeypatch):
    """A pipeline that runs no model, and answers with the image's index, the question and the choices."""
    vqa, widths = vqa.replace(), [image.width for image in noise_images]

    def forward(requests, **_):
        return [(widths.index(request.image.size[0]), request.question, *request.choices) for request in requests]

    monkeypatch.setattr(vqa, "_forward", forward)
    monkeypatch.setattr(vqa, "postprocess", lambda output, **_: output)
    return vqa
