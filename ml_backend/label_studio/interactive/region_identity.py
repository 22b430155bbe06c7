"""Replace a region in the stock editor without crashing it.

A suggestion replaces the region with the same id. The editor stores a suggestion, and any loaded region,
under the identifier `{id}#{annotation}`. If a selection or a relation refers to an identifier that exists twice, the
page goes blank ("Cannot resolve a reference ... multiple candidates"). A region stored under the plain `{id}` is
replaced as well, and never collides. New regions therefore get a plain identifier, which lasts until the task is loaded
again. Any other region is replaced only if nothing refers to it.
"""

from ml_backend.label_studio.converters.regions import list_item_labels
from ml_backend.label_studio.schemas import Region, ResultItem

# The editor strips everything from "#" when it serializes `parentID`, and omits an empty one after loading it.
# A serialized `parentID` of "" thus proves that the region still has its plain identifier.
_PLAIN_IDENTIFIER_MARKER = "#fourclick"


def assign_plain_identifier(result_items: list[ResultItem]) -> list[ResultItem]:
    """Return a new region's items such that the editor stores the region under its plain id."""
    main_item, *other_items = result_items
    if any(item["id"] == main_item["id"] for item in other_items):
        return result_items  # the editor joins the items of one region by the suffixed identifier
    # The editor copies `value` over the region's own properties, including its identifier.
    changes = {"value": main_item["value"] | {"id": main_item["id"]}, "parentID": _PLAIN_IDENTIFIER_MARKER}
    return [main_item | changes, *other_items]


def preserve_plain_identifier(result_items: list[ResultItem]) -> list[ResultItem]:
    """Return a corrected region's items with the marker restored."""
    return [
        item | {"parentID": _PLAIN_IDENTIFIER_MARKER} if item.get("parentID") == "" else item for item in result_items
    ]


def has_plain_identifier(region: Region) -> bool:
    return region.parent_id == ""


def mark_for_deletion(region: Region) -> list[ResultItem]:
    """Return the items that delete a region painted since the task was loaded, when the suggestion is accepted."""
    # The suffix prevents a collision. The editor deletes dynamic regions on accept.
    return [item | {"id": f"{region.id}#delete", "dynamic": True} for item in region.result_items]


def has_relation(region: Region, result_items: list[ResultItem]) -> bool:
    return any(region.id in (item.get("from_id"), item.get("to_id")) for item in result_items)


def may_be_selected(polygon: Region, click: Region) -> bool:
    """Whether `polygon` can have been selected when `click` was made.

    Selecting a region activates exactly its labels, and a click copies the active labels. Switching tools then
    deactivates all but those of Labels tags. A click of a KeyPointLabels tag clears the selection.
    """
    if click.type == "keypointlabels":
        return False
    if list_item_labels(click.result_items, "polygonlabels"):
        return True
    click_labels = list_item_labels(click.result_items, "labels") or click.value.labels
    return set(click_labels) == set(list_item_labels(polygon.result_items, "labels"))
