"""Draw the example catalog's fictional products: a reference image of each, and query images of some."""

import argparse
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter, ImageOps

from kbvqa_hf.app.samples import CATALOG_DIRECTORY

CANVAS_SIDE = 800
REFERENCE_SIDE = 256
QUERY_SIZE = (560, 420)
METAL_COLOR = "#b9bec4"


@dataclass(frozen=True)
class Product:
    brand: str
    kind: str
    package: str
    color: str
    accent_color: str
    emblem_side_count: int


PRODUCTS = {
    "jam": Product("Quillberry", "PLUM JAM", "jar", "#5b2160", "#d9467a", 32),
    "oat_drink": Product("Norvale", "OAT DRINK", "carton", "#2f6fb3", "#e3b653", 4),
    "soda": Product("Zestrel", "LEMON SODA", "bottle", "#e6c619", "#2f8f3a", 32),
    "tea": Product("Tarnwick", "GREEN TEA", "box", "#23663f", "#9bc53d", 3),
    "coffee": Product("Emberoast", "COFFEE", "bag", "#4a2c1d", "#e8742a", 6),
    "soup": Product("Pomolino", "TOMATO SOUP", "can", "#c42a21", "#d9402b", 32),
    "peanut_butter": Product("Nuttleby", "PEANUT BUTTER", "jar", "#a8692c", "#1d7f85", 5),
    "corn_flakes": Product("Crispwell", "CORN FLAKES", "box", "#dd6b12", "#f2c230", 8),
}
UNKNOWN_PRODUCT = Product("Sudsora", "DISH SOAP", "bottle", "#1fa5b8", "#e0559b", 6)
QUERIES = {
    "soda": (PRODUCTS["soda"], -9, "#cfdbe3"),
    "jam": (PRODUCTS["jam"], 7, "#e6dcc8"),
    "coffee": (PRODUCTS["coffee"], 6, "#d3dfcf"),
    "unknown": (UNKNOWN_PRODUCT, 8, "#e8d9d4"),
}
"""Each query image's product, its rotation in degrees, and the color of the wall."""


def draw_package(draw: ImageDraw.ImageDraw, product: Product) -> tuple[int, int, int, int]:
    """Draw the package without its label, and return the label's rectangle."""
    color, accent_color = product.color, product.accent_color
    match product.package:
        case "jar":
            draw.rectangle((240, 180, 560, 260), color)
            draw.rounded_rectangle((190, 230, 610, 740), 70, color)
            draw.rounded_rectangle((215, 120, 585, 205), 16, accent_color)
            for x in range(235, 575, 22):
                draw.line((x, 140, x, 195), color, 3)
            return 190, 340, 610, 650
        case "bottle":
            draw.polygon([(355, 90), (445, 90), (460, 190), (545, 340), (255, 340), (340, 190)], color)
            draw.rounded_rectangle((250, 300, 550, 780), 60, color)
            draw.rounded_rectangle((345, 25, 455, 95), 12, accent_color)
            return 250, 400, 550, 690
        case "can":
            draw.ellipse((205, 650, 595, 740), METAL_COLOR)
            draw.ellipse((210, 635, 590, 720), color)
            draw.rectangle((210, 170, 590, 680), color)
            draw.ellipse((205, 120, 595, 220), METAL_COLOR, "#7d838a", 8)
            return 210, 300, 590, 610
        case "carton":
            draw.rectangle((235, 200, 565, 770), color)
            draw.polygon([(260, 80), (540, 80), (565, 200), (235, 200)], "#dfe7ef", color, 4)
            draw.rectangle((260, 35, 540, 80), color)
            draw.ellipse((365, 110, 435, 170), accent_color)
            return 250, 320, 550, 640
        case "bag":
            draw.polygon([(215, 90), (585, 90), (570, 200), (615, 750), (185, 750), (230, 200)], color)
            draw.rectangle((210, 70, 590, 125), accent_color)
            return 245, 300, 555, 620
        case _:
            draw.polygon([(180, 140), (240, 85), (640, 85), (640, 690), (580, 750)], accent_color)
            draw.rectangle((180, 140, 580, 750), color)
            return 205, 260, 555, 600


def draw_product(product: Product) -> Image.Image:
    """Return the product on a transparent background."""
    image = Image.new("RGBA", (CANVAS_SIDE, CANVAS_SIDE))
    draw = ImageDraw.Draw(image)
    left, top, right, bottom = draw_package(draw, product)
    center = (left + right) / 2
    draw.rectangle((left, top, right, bottom), "#fbf6e9")
    draw.text((center, top + 55), product.brand, "#20242a", anchor="mm", font_size=58, stroke_width=1.5)
    draw.regular_polygon((center, (top + bottom) / 2 + 8, 56), product.emblem_side_count, fill=product.accent_color)
    draw.text((center, bottom - 42), product.kind, "#20242a", anchor="mm", font_size=40, stroke_width=1)
    shading = Image.radial_gradient("L").resize((CANVAS_SIDE, 3 * CANVAS_SIDE)).point(lambda value: value * 0.7)
    shaded = Image.composite(Image.new("RGBA", image.size, "black"), image, ImageOps.fit(shading, image.size))
    shaded.putalpha(image.getchannel("A"))
    return shaded


def draw_reference_image(product: Product) -> Image.Image:
    image = Image.alpha_composite(Image.new("RGBA", (CANVAS_SIDE, CANVAS_SIDE), "white"), draw_product(product))
    return image.convert("RGB").resize((REFERENCE_SIDE, REFERENCE_SIDE))


def draw_query_image(product: Product, angle: float, wall_color: str) -> Image.Image:
    """Return the product rotated, on a wooden table in front of a tiled wall."""
    width, height = 1200, 900
    image = Image.new("RGB", (width, height), wall_color)
    draw, generator = ImageDraw.Draw(image), random.Random(product.brand)
    for offset in range(0, width, 150):
        draw.line((offset, 0, offset, height), "white", 5)
        draw.line((0, offset, width, offset), "white", 5)
    for y in range(620, height, 8):
        shade = generator.randrange(-12, 12)
        draw.rectangle((0, y, width, y + 8), (176 + shade, 132 + shade, 88 + shade))
    cutout = draw_product(product).rotate(angle, Image.Resampling.BICUBIC)
    left, top = generator.randrange(120, 280), 60
    shadow = cutout.getchannel("A").point(lambda value: value * 0.45).filter(ImageFilter.GaussianBlur(16))
    image.paste("black", (left + 26, top + 16), shadow)
    image = image.filter(ImageFilter.GaussianBlur(3))
    image.paste(cutout, (left, top), cutout)
    return image.resize(QUERY_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=CATALOG_DIRECTORY, dest="output_directory", metavar="DIRECTORY")
    output_directory = parser.parse_args().output_directory
    images = {f"images/{name}.jpg": draw_reference_image(product) for name, product in PRODUCTS.items()}
    images |= {f"queries/{name}.jpg": draw_query_image(*arguments) for name, arguments in QUERIES.items()}
    for name, image in images.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(output_directory / name, quality=85, optimize=True)
    print(f"Wrote {len(images)} images to {output_directory}")


if __name__ == "__main__":
    main()
