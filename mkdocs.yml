site_name: litloom
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
nav:
  - index.md
  - tutorial.md
  - How-to guides:
      [simulator.md, policies.md, pictures.md, state.md, play.md, record.md, scenes.md, rooms.md, distillation.md, knn_lm.md, training.md, machines.md, wan.md, many_gpus.md, commands.md, embedding.md, own_network.md, new_pipeline.md]
  - Pipeline reference: [video_vae.md, caches.md, world_model.md, objects.md, reward.md, memory_lm.md, detector.md, intervention.md, ppo.md]
  - General reference: [formats.md, benchmarks.md, promises.md, api.md, architecture.md]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members: []
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: {warnings: false}
