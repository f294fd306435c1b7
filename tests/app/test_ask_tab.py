"""The Ask tab in a browser, on a pipeline whose answers are predictable."""

import datetime
from types import SimpleNamespace

from gradio import route_utils, state_holder
from playwright.sync_api import expect

from examples.app_picture import ask_question, submit_question, upload_image, wait_for_answers
from kbvqa_hf.app.ask_tab import EXPIRY_CHECK_SECONDS
from tests.app.helpers import MARKUP, SHELF_QUESTION, decode_data_uri, get_color_name, save_image, save_text
from tests.fake_hub import FakeHub

GENERAL_QUESTION = "Why is it ripe?"


def change_image(tab, path):
    tab.locator("#image").get_by_label("Remove Image").click()
    upload_image(tab, path)


def upload_documents(tab, *paths):
    tab.get_by_label("Your uploads").check()
    tab.locator("#files input[type=file]").set_input_files(paths)
    expect(tab.locator(".kb-files")).to_contain_text(paths[-1].name)


def get_figure_color(card, selector):
    return get_color_name(decode_data_uri(card.locator(f"{selector} img").get_attribute("src")))


def test_cited_answer_quotes_its_row_beside_the_reference_image(tab, tmp_path):
    upload_image(tab, save_image(tmp_path, "green"))
    card = ask_question(tab, SHELF_QUESTION)
    expect(card.locator(".kb-answer")).to_have_text("9A")
    expect(card.locator("blockquote")).to_have_text(["name: Kaiser; shelf: 9A"])
    expect(card.locator(".kb-source")).to_have_text("Cited from knowledge[1]")
    expect(card.locator(".kb-reference")).to_have_text("Reference image: Kaiser")
    assert get_figure_color(card, ".kb-reference") == "green"
    query_box, reference_box = (card.locator(name).bounding_box() for name in (".kb-query", ".kb-reference"))
    assert reference_box["y"] == query_box["y"]


def test_uncited_answer_and_abstention_say_so_and_quote_nothing(tab, tmp_path):
    upload_image(tab, save_image(tmp_path, "green"))
    guess = ask_question(tab, GENERAL_QUESTION)
    expect(guess.locator(".kb-answer")).to_have_text("a guess")
    expect(guess.locator(".kb-source")).to_contain_text("Not cited: this is the models' own knowledge")
    expect(guess.locator(".kb-reference")).to_have_count(0)

    empty_cell = ask_question(tab, "Who is the supplier?")
    expect(empty_cell.locator(".kb-answer")).to_have_text("No answer")
    expect(empty_cell.locator(".kb-source")).to_contain_text("Recognized Kaiser, but found no answer")

    change_image(tab, save_image(tmp_path, "blue"))
    unknown_item = ask_question(tab, SHELF_QUESTION)
    expect(unknown_item.locator(".kb-source")).to_contain_text("No item of the documents was recognized")
    expect(unknown_item.locator(".kb-reference")).to_have_count(0)
    expect(tab.locator("blockquote")).to_have_count(0)


def test_error_progress_and_answer_are_on_a_phone_screen(open_tab, reader, tmp_path):
    tab = open_tab(width=390, height=660)
    error = ask_question(tab, GENERAL_QUESTION).get_by_role("alert")
    expect(error).to_have_text("Add an image first.")
    expect(error).to_be_in_viewport(ratio=1)

    upload_image(tab, save_image(tmp_path, "red"))
    with reader.block_answers():
        card = submit_question(tab, GENERAL_QUESTION)
        expect(card.get_by_role("status")).to_be_in_viewport(ratio=1)
    expect(card.locator(".kb-answer")).to_be_in_viewport(ratio=1)

    card = ask_question(tab, SHELF_QUESTION)
    expect(card.locator(".kb-answer")).to_be_in_viewport(ratio=1)
    expect(card.locator(".kb-reference")).to_be_in_viewport(ratio=1)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_queued_questions_use_the_image_submitted_with_each(tab, reader, tmp_path):
    upload_image(tab, save_image(tmp_path, "blue"))
    with reader.block_answers():
        cards = [submit_question(tab, GENERAL_QUESTION)]
        for color in ("red", "green"):
            change_image(tab, save_image(tmp_path, color))
            cards.append(submit_question(tab, SHELF_QUESTION))
        change_image(tab, save_image(tmp_path, "yellow"))
    wait_for_answers(tab)
    expect(tab.locator(".kb-answer")).to_have_text(["9A", "4C", "a guess"])
    assert [get_figure_color(card, ".kb-query") for card in cards] == ["blue", "red", "green"]


def test_question_waits_for_uploads_in_progress(tab, tmp_path):
    def ask_during_upload(selector, paths):
        routes = []
        tab.route("**/upload?*", lambda route: routes.append(route), times=1)
        with tab.expect_request("**/upload?*"):
            tab.locator(f"{selector} input[type=file]").set_input_files(paths)
        tab.locator("#question").get_by_role("textbox").fill(SHELF_QUESTION)
        tab.locator("#ask").click()
        routes[0].continue_()

    upload_image(tab, save_image(tmp_path, "red"))
    ask_during_upload("#image", save_image(tmp_path, "green"))  # Like a drop, this replaces the image directly.
    expect(tab.locator(".kb-answer")).to_have_text(["9A"])

    tab.get_by_label("Your uploads").check()
    table = save_text(tmp_path, "stock.csv", "name,image,shelf\nLime,green.png,1F\nCherry,red.png,2F\n")
    ask_during_upload("#files", [table, tmp_path / "green.png", tmp_path / "red.png"])
    expect(tab.locator(".kb-answer")).to_have_text(["1F", "9A"])


def test_choices_stay_visible_and_are_named_in_the_answer(tab, tmp_path):
    upload_image(tab, save_image(tmp_path, "red"))
    choices = tab.get_by_label("Choices")
    choices.fill("<i>sun</i>\n\n<i>rain</i>")
    card = ask_question(tab, GENERAL_QUESTION)
    expect(tab.get_by_label("Explain the answer")).to_be_hidden()
    expect(choices).to_be_visible()
    expect(card.locator(".kb-answer")).to_have_text("<i>rain</i>")
    expect(card.locator(".kb-choices")).to_have_text("Limited to the choices: <i>sun</i> | <i>rain</i>")

    tab.get_by_text("What is a baby of this animal called?").click()
    expect(choices).to_have_value("")


def test_skipped_content_is_reported_and_the_rest_is_searched(tab, tmp_path):
    server_image = save_image(tmp_path, "green")
    with FakeHub() as other_server:
        rows = ["Cherry,images/red.png,2F", f"Lime,{server_image},1F", f"Plum,{other_server.url}/plum.png,3F"]
        table = save_text(tmp_path, "stock.csv", "\n".join(["name,image,shelf", *rows]))
        upload_documents(tab, table, save_text(tmp_path, "broken.pdf", "not a PDF"))
        expect(tab.locator(".kb-skipped")).to_contain_text("'images/red.png' does not exist")
        upload_documents(tab, save_image(tmp_path, "red"))
        upload_image(tab, tmp_path / "red.png")
        card = ask_question(tab, SHELF_QUESTION)
        assert other_server.requests == []
    expect(card.locator(".kb-answer")).to_have_text("2F")
    assert get_figure_color(card, ".kb-reference") == "red"
    expect(tab.locator(".kb-skipped li")).to_contain_text(
        ["Skipped a document: broken.pdf", "green.png' is outside", "plum.png' is outside"]
    )
    expect(tab.locator(".kb-skipped li")).to_have_count(3)


def test_documents_stay_in_the_tab_that_uploaded_them(open_tab, tmp_path):
    first_tab, second_tab = open_tab(), open_tab()
    image = save_image(tmp_path, "red")
    table = f'name,image,shelf\nCherry,red.png,"{MARKUP.replace('"', '""')}"\nLime,green.png,1F'
    upload_documents(first_tab, image, save_image(tmp_path, "green"), save_text(tmp_path, "stock.csv", table))
    for tab in (first_tab, second_tab):
        upload_image(tab, image)
    assert ask_question(first_tab, SHELF_QUESTION).locator(".kb-answer").text_content() == MARKUP
    assert first_tab.evaluate("window.ran") is None

    expect(ask_question(second_tab, SHELF_QUESTION).locator(".kb-answer")).to_have_text("4C")
    second_tab.get_by_label("Your uploads").check()
    expect(ask_question(second_tab, SHELF_QUESTION)).to_contain_text("You have no readable uploads")
    expect(second_tab.locator("#documents")).to_contain_text("No uploads")

    first_tab.get_by_role("button", name="Remove uploads").click()
    expect(first_tab.locator("#documents")).to_contain_text("No uploads")


def test_previews_show_heic_and_tiff_and_report_a_damaged_image(tab, tmp_path):
    upload_image(tab, save_text(tmp_path, "fake.png", "not an image"))
    message = "Cannot read the image 'fake.png': it is not an image file, or is damaged"
    expect(tab.locator("#image-error").get_by_role("alert")).to_have_text(message)
    for name in ("red.heic", "red.tiff"):
        change_image(tab, save_image(tmp_path, "red", name))
        expect(tab.locator("#image img")).to_have_js_property("naturalWidth", 320)
    expect(tab.locator("#image-error")).to_be_hidden()
    expect(ask_question(tab, SHELF_QUESTION).locator(".kb-answer")).to_have_text("4C")


def test_expired_uploads_leave_the_page(server, open_tab, tmp_path, monkeypatch):
    class LaterDatetime(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + datetime.timedelta(minutes=61)

    tab = open_tab(fake_clock=True)
    upload_image(tab, save_image(tmp_path, "red"))
    upload_documents(tab, save_text(tmp_path, "notes.txt", "The shop opens at nine."))
    with monkeypatch.context() as patch:
        patch.setattr(state_holder, "datetime", SimpleNamespace(datetime=LaterDatetime))
        patch.setattr(route_utils, "datetime", LaterDatetime)
        server.state_holder.delete_all_expired_state()
        route_utils.delete_files_created_by_app(server, server.delete_cache[1])
    tab.clock.fast_forward(EXPIRY_CHECK_SECONDS * 1000)
    expect(tab.locator("#documents")).to_contain_text("No uploads")
    expect(tab.get_by_text("notes.txt")).to_have_count(0)
    expect(tab.locator("#image img")).to_have_count(0)

    tab.get_by_text("What is a baby of this animal called?").click()  # The samples do not expire.
    expect(tab.locator("#image img")).to_have_js_property("naturalWidth", 451)
