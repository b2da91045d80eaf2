find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

millrace_library(millrace_data
  SOURCES buffer_pool.cpp byte_rows.cpp cifar_dataset.cpp class_names.cpp file.cpp folder.cpp
          idx_dataset.cpp idx_file.cpp image_folder.cpp image_list.cpp loader.cpp open_dataset.cpp
          order.cpp prefetcher.cpp safetensors.cpp safetensors_dataset.cpp safetensors_header.cpp
          synthetic.cpp transformed.cpp
          image/crops.cpp image/decoder.cpp image/jpeg.cpp image/png.cpp image/resample.cpp
  LINKS millrace_core JPEG::JPEG nlohmann_json::nlohmann_json PNG::PNG Threads::Threads ZLIB::ZLIB)
set_target_properties(millrace_data PROPERTIES UNITY_BUILD_BATCH_SIZE 12)

# Its loops are left to the vectoriser, and its weights must round as Pillow's do.
set_source_files_properties(image/resample.cpp PROPERTIES
  COMPILE_OPTIONS "$<IF:$<CONFIG:Debug>,-O1,-O3>;-ffp-contract=off")
