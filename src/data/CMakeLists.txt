find_package(GraphicsMagick REQUIRED)
find_package(JPEG REQUIRED)
find_package(ZLIB REQUIRED)

millrace_library(millrace_data
  SOURCES buffer_pool.cpp byte_rows.cpp cifar_dataset.cpp class_names.cpp folder.cpp
          idx_dataset.cpp idx_file.cpp image_folder.cpp image_list.cpp loader.cpp open_dataset.cpp
          order.cpp prefetcher.cpp safetensors.cpp safetensors_dataset.cpp safetensors_header.cpp
          sharded_safetensors.cpp split_folders.cpp synthetic.cpp transformed.cpp
          image/crops.cpp image/decoder.cpp image/jpeg.cpp image/magick.cpp image/resample.cpp
  LINKS millrace_core JPEG::JPEG Threads::Threads ZLIB::ZLIB)
target_link_libraries(millrace_data PRIVATE GraphicsMagick::GraphicsMagick)
# Its header defines many short macros.
set_source_files_properties(image/magick.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(millrace_data PROPERTIES UNITY_BUILD_BATCH_SIZE 12)

# Its loops are left to the vectoriser, and its weights must round as Pillow's do.
set_source_files_properties(image/resample.cpp PROPERTIES
  COMPILE_OPTIONS "$<IF:$<CONFIG:Debug>,-O1,-O3>;-ffp-contract=off")
