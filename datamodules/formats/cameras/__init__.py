"""The camera files of structure from motion and of renderers: COLMAP, transforms.json and RealEstate10K."""
