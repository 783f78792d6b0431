"""Has Pillow save one picture in the many ways that people's files have it.

    python make_pictures.py pictures

Upright, it is 48 x 32 pixels. Its quarters, by rows, are red, green, blue and white, or four greys in the
files named `grey*`. Where a file has transparency, the white quarter is clear, and black underneath.
"""

import sys
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

WIDTH, HEIGHT = 48, 32
COLOURS = [(255, 0, 0, 255), (0, 255, 0, 255), (0, 0, 255, 255), (255, 255, 255, 255)]
GREYS = [0, 85, 170, 255]
# Each EXIF orientation, and what a camera has done to a picture that needs it.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def quarters(mode: str, values: list[int] | list[tuple[int, int, int, int]]) -> Image.Image:
    small = Image.new(mode, (2, 2))
    small.putdata(values)
    return small.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)


def save_turned(picture: Image.Image, orientation: int, path: Path) -> None:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    picture.transpose(TURNS[orientation]).save(path, exif=exif, quality=95)
    assert ImageOps.exif_transpose(Image.open(path)).size == picture.size


def main(folder: Path) -> None:
    picture = quarters("RGBA", COLOURS).convert("RGB")
    clear = quarters("RGBA", [*COLOURS[:3], (0, 0, 0, 0)])
    later_frames = [ImageOps.invert(picture)]
    for extension in ("png", "jpg", "webp", "gif"):
        picture.save(folder / f"plain.{extension}", quality=95)
    for extension in ("png", "webp", "gif"):
        clear.save(folder / f"clear.{extension}", lossless=True, exact=True)
        picture.save(
            folder / f"animated.{extension}", save_all=True, append_images=later_frames, lossless=True
        )
    clear.quantize().save(folder / "clear_palette.png")
    picture.save(folder / "progressive.jpg", quality=95, progressive=True)
    picture.save(folder / "restarts.jpg", quality=95, restart_marker_rows=1)
    picture.save(folder / "two_pictures.jpg", "MPO", quality=95, save_all=True, append_images=later_frames)
    picture.convert("CMYK").save(folder / "cmyk.jpg", quality=95)
    for orientation in TURNS:
        save_turned(picture, orientation, folder / f"turned_{orientation}.jpg")
    for extension in ("png", "webp"):
        save_turned(picture, 6, folder / f"turned_6.{extension}")
    for extension in ("png", "jpg"):
        quarters("L", GREYS).save(folder / f"grey.{extension}", quality=95)
    quarters("I;16", [257 * grey for grey in GREYS]).save(folder / "grey_16_bits.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
