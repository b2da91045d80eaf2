millrace_test(data_test
  SOURCES cifar_test.cpp dataset_test.cpp image_folder_test.cpp image_test.cpp loader_test.cpp
          safetensors_test.cpp split_folders_test.cpp
  LINKS millrace_data PNG::PNG)
