import shapely

from ml_backend.preannotation.instances import InstancePrediction, suppress_covered_polygons
from ml_backend.structures.predictions import PolygonPrediction


def test_suppress_covered_polygons_drops_polygon_covered_by_higher_scores_of_its_class():
    instances = [
        InstancePrediction(label, PolygonPrediction(shapely.box(*corners), 1), score)
        for label, score, corners in [
            ("car", 0.5, (0, 0, 9, 4)),
            ("car", 0.9, (0, 0, 4, 4)),
            ("car", 0.8, (5, 0, 9, 4)),
            ("wheel", 0.4, (1, 3, 2, 4)),
        ]
    ]
    assert [instance.score for instance in suppress_covered_polygons(instances)] == [0.9, 0.8, 0.4]
